"""The troubles that `diagnose` knows, each with its rule over a log's counts. docs/choosing.md lists the limits."""

from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import pandas as pd

from .history import FEWEST

SELDOM_GIVEN = 0.05  # a reward that scores at most this share of the rollouts is nearly always None
Verdict = tuple[bool, str]  # whether the trouble is there, and the evidence


class NotMeasuredError(Exception):
    """The log has too little to judge a trouble by. The message completes "it needs"."""


class Trouble(NamedTuple):
    """`task` is the suite's task that has this trouble. If there is none, `remedy` says what to do."""

    title: str
    judge: Callable[[pd.DataFrame], Verdict]
    task: str | None = None
    remedy: str = ""


_TRL_LOG = "trainer_state.json, which each checkpoint has and trainer.save_state() writes"
_NEEDS = {
    "groups": f"{FEWEST} groups that a correctness reward has judged",
    "judged": f"{FEWEST} rollouts that a correctness reward has judged",
    "mixed": f"{FEWEST} groups with both right and wrong rollouts",
    "right_pairs": f"{FEWEST} pairs of right rollouts with readable answers, both early and late",
    "rollouts": f"{FEWEST} rollouts",
    "sampled": f"the lengths of {FEWEST} groups both early and late, or {_TRL_LOG}",
    "with_cap": f"the lengths of {FEWEST} rollouts and the run's run.json, or {_TRL_LOG}",
    "with_entropy": f"TRL's entropy, both early and late, from {_TRL_LOG}",
    "with_options": f"{FEWEST} rollouts whose gold is several options",
    "with_process": f'{FEWEST} right rollouts scored by a reward whose reward_role is "process". It may have weight 0',
    "with_sampler": f"TRL's sampling/* metrics, which it logs only with vLLM, from {_TRL_LOG}",
}


def _leading(counts: pd.DataFrame, unit: str, share: float) -> pd.DataFrame:
    """The first batches that hold this share of the log's `unit`, and enough of it to go by."""
    if unit not in counts or counts[unit].sum() < FEWEST:
        raise NotMeasuredError(_NEEDS[unit])
    return counts[counts[unit].cumsum() - counts[unit] < max(share * counts[unit].sum(), FEWEST)]


def _early_and_late(counts: pd.DataFrame, unit: str) -> tuple[pd.Series, pd.Series]:
    early, late = _leading(counts, unit, 0.05), _leading(counts[::-1], unit, 0.2)
    if early.index.max() >= late.index.min():
        raise NotMeasuredError(_NEEDS[unit])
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


def _reads_answers(counts: pd.DataFrame) -> bool:
    return "read" in counts and counts["read"].any() and counts["right_and_read"].sum() >= counts["right"].sum() / 2


def _with_answers(judge: Callable[[pd.DataFrame], Verdict]) -> Callable[[pd.DataFrame], Verdict]:
    def checked(counts: pd.DataFrame) -> Verdict:
        if not (_reads_answers(counts) and counts["groups"].any()):
            raise NotMeasuredError("a correctness reward, and an answer_extractor that reads the right answers")
        return judge(counts)

    return checked


def _dead_reward(counts: pd.DataFrame) -> Verdict:
    sums, faults = counts.sum(), []
    names = [name.removeprefix("due/") for name in counts if name.startswith("due/") and sums[name] >= 4 * FEWEST]
    if not names:
        raise NotMeasuredError(f"the rewards of {4 * FEWEST} rollouts")
    for name in names:
        if (given := sums[f"given/{name}"] / sums[f"due/{name}"]) <= SELDOM_GIVEN:
            faults.append(f"{name} is None for {1 - given:.0%} of rollouts.")
        elif not sums[f"varied/{name}"]:
            faults.append(f"{name} never differs within a group, so it teaches nothing.")
    return bool(faults), " ".join(faults) or "Each reward differs within some groups."


def _sampler_gap(counts: pd.DataFrame) -> Verdict:
    gap = max(_share(counts, "sampler_gap", "with_sampler", 1), _late(counts, "sampler_gap", "with_sampler"))
    return gap >= 0.04, f"The sampler's log-prob of a token is {gap:.3f} from the policy's, on average."


def _cut_off(counts: pd.DataFrame) -> Verdict:
    """The policy soon learns to stay under the limit, and then the late rollouts no longer show why it is short."""
    early, late = _share(counts, "at_cap", "with_cap", 0.05), _late(counts, "at_cap", "with_cap")
    evidence = f"{early:.0%} of rollouts early in the run, and {late:.0%} late, are cut off by max_completion_length."
    return max(early, late) >= 0.2, evidence + " That may have taught the policy to be short." * (early >= 0.2 > late)


def _entropy_collapse(counts: pd.DataFrame) -> Verdict:
    """A policy that has solved its task is rightly sure of itself."""
    early, late = (sums["entropy"] / sums["with_entropy"] for sums in _early_and_late(counts, "with_entropy"))
    evidence, accuracy = f"The entropy goes from {early:.3g} early in the run to {late:.3g} late.", 0.0
    with suppress(NotMeasuredError):
        accuracy = _late(counts, "right", "judged")
        evidence += f" By then {accuracy:.0%} of rollouts are right."
    return bool(late < 0.1 * early and accuracy < 0.9), evidence


def _outweighed(counts: pd.DataFrame) -> Verdict:
    share = _share(counts, "outranked", "mixed", 1)
    return share >= 0.1, f"In {share:.0%} of mixed groups, a wrong rollout's summed reward is above a right one's."


def _rare_success(counts: pd.DataFrame) -> Verdict:
    """GRPO often ends on one wrong answer where it began with many, so the early groups count too."""
    failing, has_answers = _late(counts, "all_wrong", "groups"), _reads_answers(counts)
    if not counts["right"].any() and counts["graded"].sum() > counts["groups"].sum() / 2:
        raise NotMeasuredError("a correct_threshold that the reward reaches, since it is graded")
    counts = counts.assign(scattered=counts["all_wrong"] - has_answers * counts.get("repeating", 0))
    early, late = _share(counts, "scattered", "groups", 0.05), _late(counts, "scattered", "groups")
    evidence = f"{early:.0%} of groups early in the run, and {late:.0%} late, are all wrong"
    evidence += f" with varied answers. Late, {failing:.0%} have no right rollout." if has_answers else "."
    return max(early, late) >= 0.2 and failing >= 0.1, evidence


def _shrinking_diversity(counts: pd.DataFrame) -> Verdict:
    early, late = (sums["unlike_pairs"] / sums["right_pairs"] for sums in _early_and_late(counts, "right_pairs"))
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
    "dead_reward": Trouble(
        "A reward gives no signal",
        _dead_reward,
        remedy="Call it on a few logged completions, and check the columns that it reads. If it is meant to be "
        "constant, give it a weight of 0 in reward_weights.",
    ),
    "sampler_gap": Trouble(
        "The sampler disagrees with the policy",
        _sampler_gap,
        remedy="Give vLLM the policy's precision, with no quantisation, and check that the weights reach it. Keep "
        "vllm_importance_sampling_correction on, and look at vllm_importance_sampling_mode.",
    ),
    "cut_off": Trouble(
        "Cut-off answers",
        _cut_off,
        remedy="Raise max_completion_length, or set mask_truncated_completions.",
    ),
    "unreadable": Trouble(
        "Unreadable answers",
        _with_answers(_late_share("unreadable", "rollouts", 0.15, "of rollouts fail with no readable answer")),
        remedy="Read a few in the report. Ask for the format in the prompt, teach it with sft, or add a format reward.",
    ),
    "side_reward": Trouble(
        "A side reward outweighs correctness",
        _outweighed,
        remedy="Lower the other rewards' weights, until together they span less than the correctness reward does.",
    ),
    "entropy_collapse": Trouble(
        "The entropy has collapsed",
        _entropy_collapse,
        remedy="Lower learning_rate, or raise epsilon_high, entropy_coef or beta.",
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
        _with_answers(
            _late_share(
                "repeating", "groups", 0.1, "of groups are all wrong, with one answer in most of their rollouts"
            )
        ),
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


def judge_troubles(counts: pd.DataFrame) -> dict[str, tuple[bool | None, str]]:
    """By trouble: whether it is there and the evidence, or None and what the log lacks."""
    found: dict[str, tuple[bool | None, str]] = {}
    for name, trouble in TROUBLES.items():
        try:
            is_found, evidence = trouble.judge(counts)
            found[name] = (bool(is_found), evidence)
        except NotMeasuredError as need:
            found[name] = (None, f"It needs {need}.")
    return found
