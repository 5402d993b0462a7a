"""The troubles that `diagnose` knows, and the order in which it suspects them. The reference lists the limits."""

from collections.abc import Callable
from typing import NamedTuple

from . import reward_rules, rollout_rules, update_rules
from .observed import NotMeasuredError, Observed, Verdict


class Trouble(NamedTuple):
    """A trouble's title and its rule.

    Attributes:
        is_fault: A setting or a reward causes it, so no shaping method would cure it.
        task: The suite's task that has this trouble, if shaping methods were studied on it.
        follows_from: Another fault that causes this one too. If that was found, it is the one to mend.
    """

    title: str
    rule: Callable[[Observed], Verdict]
    is_fault: bool = False
    task: str | None = None
    follows_from: str | None = None


# A trouble stands before those that it can cause.
TROUBLES = {
    "not_finite": Trouble("The update is not finite", update_rules.not_finite, is_fault=True),
    "dead_reward": Trouble("A reward gives no signal", reward_rules.dead_reward, is_fault=True),
    "sampler_gap": Trouble("The sampler disagrees with the policy", update_rules.sampler_gap, is_fault=True),
    "masked_updates": Trouble("Most of the gradient is masked", update_rules.masked_updates, is_fault=True),
    "reward_hacking": Trouble("A reward gains while correctness does not", reward_rules.reward_hacking, is_fault=True),
    "cut_off": Trouble("Cut-off answers", update_rules.cut_off, is_fault=True),
    "collapse": Trouble(
        "The reward has collapsed", reward_rules.collapse, is_fault=True, follows_from="reward_hacking"
    ),
    "instability": Trouble("The update is unstable", update_rules.instability, is_fault=True),
    "overfitting": Trouble("The policy overfits its training prompts", reward_rules.overfitting, is_fault=True),
    "unreadable": Trouble("Unreadable answers", rollout_rules.unreadable, is_fault=True),
    "side_reward": Trouble("A side reward outweighs correctness", rollout_rules.side_reward, is_fault=True),
    "entropy_collapse": Trouble(
        "The entropy has collapsed", update_rules.entropy_collapse, is_fault=True, follows_from="reward_hacking"
    ),
    "missed_options": Trouble("Correct options are left out", rollout_rules.missed_options, task="missed_options"),
    "rare_success": Trouble("Successes are rare", rollout_rules.rare_success, task="rare_success"),
    "confident_wrong": Trouble("Wrong answers are repeated", rollout_rules.confident_wrong, task="confident_wrong"),
    "unsound_reasoning": Trouble(
        "Right answers come from unsound reasoning", rollout_rules.unsound_reasoning, task="unsound_reasoning"
    ),
    "shrinking_diversity": Trouble(
        "Right answers lose their diversity", rollout_rules.shrinking_diversity, task="many_right"
    ),
    "growing_length": Trouble("Completions grow longer", update_rules.growing_length, task="needless_length"),
    "all_right": Trouble("Most groups are all right", rollout_rules.all_right),
    "level_groups": Trouble("Most groups have equal rewards", reward_rules.level_groups),
    "no_progress": Trouble("The reward does not rise", reward_rules.no_progress),
}


def judge_troubles(run: Observed) -> tuple[dict[str, Verdict], dict[str, str]]:
    """The verdicts with the likeliest cause first, and for each trouble with no verdict what the log lacks."""
    verdicts = {}
    lacks = {}
    for name, trouble in TROUBLES.items():
        try:
            verdicts[name] = trouble.rule(run)
        except NotMeasuredError as need:
            lacks[name] = f"It needs {need}."
    by_likelihood = sorted(verdicts.items(), key=lambda item: bool(item[1].is_found and item[1].is_minor))
    return dict(by_likelihood), lacks
