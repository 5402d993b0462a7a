"""The troubles that `diagnose` knows, each with its rule over a log's counts. docs/choosing.md lists the limits."""

from collections.abc import Callable
from typing import NamedTuple

import pandas as pd

_FEWEST = 32  # groups, rollouts or pairs that a figure must rest on
Verdict = tuple[bool, str]  # whether the trouble is there, and the evidence


class NotMeasuredError(Exception):
    """The log has too little to judge a trouble by. The message completes "it needs"."""


class Trouble(NamedTuple):
    """`task` is the suite's task that has this trouble. If there is none, `remedy` says what to do."""

    title: str
    judge: Callable[[pd.DataFrame], Verdict]
    task: str | None = None
    remedy: str = ""


_NEEDS = {
    "groups": "groups that a correctness reward has judged",
    "mixed": "groups with both right and wrong rollouts",
    "right_pairs": "pairs of right rollouts with readable answers, both early and late",
    "rollouts": "rollouts",
    "sampled": "groups, both early and late",
    "with_cap": "rollouts, and the run's run.json",
    "with_options": "rollouts whose gold is several options",
    "with_process": "right rollouts scored by a reward with 'process' in its name, which may have weight 0",
}


def _leading(counts: pd.DataFrame, unit: str, share: float) -> pd.DataFrame:
    """The first batches that hold this share of the log's `unit`, and enough of it to go by."""
    if unit not in counts or counts[unit].sum() < _FEWEST:
        raise NotMeasuredError(f"{_FEWEST} {_NEEDS[unit]}")
    return counts[counts[unit].cumsum() - counts[unit] < max(share * counts[unit].sum(), _FEWEST)]


def _early_and_late(counts: pd.DataFrame, unit: str) -> tuple[pd.Series, pd.Series]:
    early, late = _leading(counts, unit, 0.05), _leading(counts[::-1], unit, 0.2)
    if early.index.max() >= late.index.min():
        raise NotMeasuredError(f"{_FEWEST} {_NEEDS[unit]}")
    return early.sum(), late.sum()


def _share(counts: pd.DataFrame, name: str, unit: str, part: float) -> float:
    sums = _leading(counts, unit, part).sum()
    return float(sums.get(name, 0) / sums[unit])


def _late(counts: pd.DataFrame, name: str, unit: str) -> float:
    return _share(counts[::-1], name, unit, 0.2)


def _late_share(name: str, unit: str, limit: float, evidence: str) -> Callable[[pd.DataFrame], Verdict]:
    def judge(counts: pd.DataFrame) -> Verdict:
        share = _late(counts, name, unit)
        return share >= limit, f"Late in the run, {share:.0%} {evidence}."

    return judge


def _unreadable(counts: pd.DataFrame) -> Verdict:
    if counts["right_and_read"].sum() < counts["right"].sum() / 2 or not counts["groups"].any():
        raise NotMeasuredError("a correctness reward, and an answer_extractor that reads the right answers")
    return _late_share("unreadable", "rollouts", 0.15, "of rollouts fail with no readable answer")(counts)


def _outweighed(counts: pd.DataFrame) -> Verdict:
    share = _share(counts, "outranked", "mixed", 1)
    return share >= 0.1, f"In {share:.0%} of mixed groups, a wrong rollout's summed reward is above a right one's."


def _rare_success(counts: pd.DataFrame) -> Verdict:
    """GRPO often ends on one wrong answer where it began with many, so the early groups count too."""
    failing = _late(counts, "all_wrong", "groups")
    early, late = (_share(own, "scattered", "groups", part) for own, part in ((counts, 0.05), (counts[::-1], 0.2)))
    evidence = f"{early:.0%} of groups early in the run, and {late:.0%} late, are all wrong with varied answers."
    return max(early, late) >= 0.2 and failing >= 0.1, f"{evidence} Late, {failing:.0%} have no right rollout."


def _shrinking_diversity(counts: pd.DataFrame) -> Verdict:
    early, late = (own["unlike_pairs"] / own["right_pairs"] for own in _early_and_late(counts, "right_pairs"))
    evidence = (
        f"Two right rollouts of a group differ in their answer {early:.0%} of the time early, and {late:.0%} late."
    )
    return early >= 0.2 and late <= early / 2, evidence


def _growing_length(counts: pd.DataFrame) -> Verdict:
    """Lengths differ much between prompts, so the growth must also be three times its standard error."""
    parts = pd.DataFrame(_early_and_late(counts, "sampled"))
    early, late = means = parts["length"] / parts["sampled"]
    error = ((parts["length_squared"] / parts["sampled"] - means**2).clip(lower=0) / parts["sampled"]).sum() ** 0.5
    evidence = f"Completions go from {early:,.1f} tokens early in the run to {late:,.1f} late."
    return bool(late - early > max(0.15 * early, 3 * error)), evidence


def _all_right(counts: pd.DataFrame) -> Verdict:
    share = _share(counts, "all_right", "groups", 1)
    return share >= 2 / 3, f"Over the whole run, {share:.0%} of groups are all right."


# A trouble stands before those that it can cause.
TROUBLES = {
    "cut_off": Trouble(
        "Cut-off answers",
        _late_share("at_cap", "with_cap", 0.2, "of rollouts reach max_completion_length"),
        remedy="Raise max_completion_length, or set mask_truncated_completions.",
    ),
    "unreadable": Trouble(
        "Unreadable answers",
        _unreadable,
        remedy="Read a few in the report. Ask for the format in the prompt, teach it with sft, or add a format reward.",
    ),
    "side_reward": Trouble(
        "A side reward outweighs correctness",
        _outweighed,
        remedy="Lower the other rewards' weights, until together they span less than the correctness reward does.",
    ),
    "missed_options": Trouble(
        "Correct options are left out",
        _late_share(
            "partial", "with_options", 0.1, "of answers to questions with several correct options give only some"
        ),
        "missed_options",
    ),
    "rare_success": Trouble("Successes are rare", _rare_success, "rare_success"),
    "confident_wrong": Trouble(
        "Wrong answers are repeated",
        _late_share("repeating", "groups", 0.1, "of groups are all wrong, with one answer in most of their rollouts"),
        "confident_wrong",
    ),
    "unsound_reasoning": Trouble(
        "Right answers come from unsound reasoning",
        _late_share(
            "unsound", "with_process", 0.25, "of right rollouts get under three quarters of the best process reward"
        ),
        "unsound_reasoning",
    ),
    "shrinking_diversity": Trouble("Right answers lose their diversity", _shrinking_diversity, "many_right"),
    "growing_length": Trouble("Completions grow longer", _growing_length, "needless_length"),
    "all_right": Trouble(
        "Most groups are all right",
        _all_right,
        remedy="They give GRPO no gradient. Use harder prompts, stop sooner, or set dynamic_sampling.",
    ),
}
