"""The rules for troubles that only the rollouts show. They go by the counts of `Symptoms`."""

import pandas as pd

from .observed import NotMeasuredError, Observed, Verdict
from .reward_rules import FEWEST

_NEEDS = {
    "groups": f"{FEWEST} groups that a correctness reward has judged",
    "mixed": f"{FEWEST} groups with both right and wrong rollouts",
    "right_pairs": f"{FEWEST} pairs of right rollouts with readable answers, both early and late",
    "rollouts": f"{FEWEST} rollouts",
    "with_options": f"{FEWEST} rollouts whose gold is several options",
    "with_process": f'{FEWEST} right rollouts scored by a reward whose reward_role is "process". It may have weight 0',
}
_EARLY = 0.05
_LATE = 0.2


def unreadable(run: Observed) -> Verdict:
    _require_answers(run.counts)
    share = _late_share(run.counts, "unreadable", "rollouts")
    return Verdict(
        share >= 0.15,
        f"Late in the run, {share:.0%} of rollouts fail with no readable answer.",
        "Ask for the answer's format in the prompt. If that is not enough, teach it with sft.",
    )


def side_reward(run: Observed) -> Verdict:
    share = _leading_share(run.counts, "outranked", "mixed", 1)
    return Verdict(
        share >= 0.1,
        f"In {share:.0%} of mixed groups, a wrong rollout's summed reward is above a right one's.",
        "Lower the other rewards' weights, until together they span less than the correctness reward does.",
    )


def missed_options(run: Observed) -> Verdict:
    share = _late_share(run.counts, "partial", "with_options")
    evidence = f"Late in the run, {share:.0%} of answers to questions with several correct options give only some."
    return Verdict(share >= 0.1, evidence)


def rare_success(run: Observed) -> Verdict:
    """GRPO often ends on one wrong answer where it began with many, so the early groups count too."""
    counts = run.counts
    failing = _late_share(counts, "all_wrong", "groups")
    if not counts["right"].any() and counts["graded"].sum() > counts["groups"].sum() / 2:
        raise NotMeasuredError("a correct_threshold that the reward reaches, since it is graded")
    has_answers = _reads_answers(counts)
    repeating = counts.get("repeating", 0) if has_answers else 0
    counts = counts.assign(scattered=counts["all_wrong"] - repeating)
    early = _leading_share(counts, "scattered", "groups", _EARLY)
    late = _late_share(counts, "scattered", "groups")
    evidence = f"{early:.0%} of groups early in the run, and {late:.0%} late, are all wrong"
    evidence += f" with varied answers. Late, {failing:.0%} have no right rollout." if has_answers else "."
    return Verdict(max(early, late) >= 0.2 and failing >= 0.1, evidence)


def confident_wrong(run: Observed) -> Verdict:
    _require_answers(run.counts)
    share = _late_share(run.counts, "repeating", "groups")
    evidence = f"Late in the run, {share:.0%} of groups are all wrong, with one answer in most of their rollouts."
    return Verdict(share >= 0.1, evidence)


def unsound_reasoning(run: Observed) -> Verdict:
    share = _late_share(run.counts, "unsound", "with_process")
    evidence = f"Late in the run, {share:.0%} of right rollouts get under three quarters of the best process reward."
    return Verdict(share >= 0.25, evidence)


def shrinking_diversity(run: Observed) -> Verdict:
    first = _leading(run.counts, "right_pairs", _EARLY)
    last = _leading(run.counts[::-1], "right_pairs", _LATE)
    if first.index.max() >= last.index.min():
        raise NotMeasuredError(_NEEDS["right_pairs"])
    early = first["unlike_pairs"].sum() / first["right_pairs"].sum()
    late = last["unlike_pairs"].sum() / last["right_pairs"].sum()
    return Verdict(
        early >= 0.2 and late <= early / 2,
        f"Two right rollouts of a group differ in their answer {early:.0%} of the time early, and {late:.0%} late.",
    )


def all_right(run: Observed) -> Verdict:
    share = _leading_share(run.counts, "all_right", "groups", 1)
    return Verdict(
        share >= 2 / 3,
        f"Over the whole run, {share:.0%} of groups are all right, and give GRPO no gradient.",
        "Use harder prompts, or stop sooner.",
        is_minor=run.has_learned,
    )


def _leading(counts: pd.DataFrame, unit: str, part: float) -> pd.DataFrame:
    """The first batches that hold this part of the log's `unit`, and enough of it to go by."""
    if unit not in counts or counts[unit].sum() < FEWEST:
        raise NotMeasuredError(_NEEDS[unit])
    before = counts[unit].cumsum() - counts[unit]
    return counts[before < max(part * counts[unit].sum(), FEWEST)]


def _leading_share(counts: pd.DataFrame, name: str, unit: str, part: float) -> float:
    sums = _leading(counts, unit, part).sum()
    return float(sums.get(name, 0) / sums[unit])


def _late_share(counts: pd.DataFrame, name: str, unit: str) -> float:
    return _leading_share(counts[::-1], name, unit, _LATE)


def _reads_answers(counts: pd.DataFrame) -> bool:
    return "read" in counts and counts["read"].any() and counts["right_and_read"].sum() >= counts["right"].sum() / 2


def _require_answers(counts: pd.DataFrame) -> None:
    if not (_reads_answers(counts) and counts["groups"].any()):
        raise NotMeasuredError(
            "rollouts with a correctness reward, and an answer_extractor that reads the right answers"
        )
