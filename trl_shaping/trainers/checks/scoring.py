"""How a run's rewards are summed and judge correctness, checked against what its methods need."""

import warnings
from collections.abc import Sequence
from itertools import combinations

from trl import GRPOConfig

from ...methods import MaxRL, PassAtK, WeightedReinforce
from ...methods.engine.stack import MethodStack
from ...rewards.attributes import attribute_of, roles_of
from ...rewards.entries import RewardEntry
from ...rollouts.correctness import (
    DEFAULT_THRESHOLD,
    NO_REWARD,
    correctness_rewards,
    find_correctness,
    unknown_correctness,
)
from ...rollouts.scoring import Scoring
from ...rollouts.sources import overlap
from ..configs import shaping_setting
from ..plan import weights_of
from .settings import normalizes_rewards

_ADD_OTHER_REWARDS = (MaxRL, PassAtK, WeightedReinforce)


def checked_scoring(args: GRPOConfig, stack: MethodStack, rewards: Sequence[RewardEntry]) -> Scoring:
    weights = weights_of(rewards)
    roles = roles_of(rewards)
    named = shaping_setting(args, "correctness_reward")
    correctness = find_correctness(weights, roles, named, shaping_setting(args, "correct_threshold"))
    judging = [reward for reward in rewards if correctness and reward.name in correctness.rewards]
    if correctness and correctness.is_exclusive and _surely_overlap(judging):
        correctness = None
        judging = []

    needed_by = [entry.name for entry in stack.entries if "correct" in entry.needs]
    if shaping_setting(args, "dynamic_sampling") and correctness_rewards(weights, roles):
        needed_by.append("dynamic_sampling")
    if needed_by and correctness is None:
        raise unknown_correctness(needed_by[0], list(weights))

    others = [reward for reward in rewards if reward not in judging and reward.weight and reward.name != NO_REWARD]
    _warn_of_unread_rewards(stack, others)
    # The async trainer lacks this setting, and always scales by the group.
    scaling = getattr(args, "scale_rewards", "group")
    return Scoring(weights, scaling, normalizes_rewards(args), correctness, roles, next(iter(needed_by), None))


def judges_by_correctness(args: GRPOConfig, scoring: Scoring) -> bool:
    """Whether dynamic sampling goes by correctness.

    A lone reward of the user's may be graded, and then any difference in it is a signal.
    """
    is_chosen = shaping_setting(args, "correctness_reward") or correctness_rewards(scoring.weights, scoring.roles)
    return bool(scoring.correctness and (is_chosen or scoring.correctness.threshold != DEFAULT_THRESHOLD))


def _surely_overlap(rewards: Sequence[RewardEntry]) -> bool:
    """Our correctness rewards read one gold, so on a shared source they score the same rollouts. Others may not."""
    ours = []
    for reward in rewards:
        module = getattr(getattr(reward.function, "func", reward.function), "__module__", "")
        if attribute_of(reward.function, "answer_kind") and module.startswith("trl_shaping."):
            ours.append(reward)
    return any(overlap(one.sources, other.sources) for one, other in combinations(ours, 2))


def _warn_of_unread_rewards(stack: MethodStack, others: Sequence[RewardEntry]) -> None:
    """`others` are the weighted rewards that do not judge correctness."""
    for entry in stack.entries:
        if entry.method.reads_rewards or isinstance(entry.method, _ADD_OTHER_REWARDS):
            continue
        unread = [reward.name for reward in others if overlap(reward.sources, entry.sources)]
        if unread:
            warnings.warn(
                f"{entry.name} does not read the summed reward, so {', '.join(unread)} is logged but not trained on. "
                "Give it a weight of 0 if that is meant.",
                stacklevel=4,
            )
