"""What shaping did to a batch, beside plain GRPO. docs/reference/metrics.md defines each metric."""

import torch
from torch import Tensor

from ...functional import effective_answer_sets, has_signal, inverted_groups
from ...rollouts.groups import Groups, plain_advantages

SIGN_FLIPS = "shaping/sign_flips"
ADVANTAGE_CHANGE = "shaping/advantage_change"
# A smaller advantage than this is rounding, and has no sign.
_ZERO = 1e-6


def changes_from_plain(plain: Tensor, advantages: Tensor) -> dict[str, Tensor]:
    """Values whose means, without NaNs, are the two metrics. Only what GRPO gives a sign can have it flipped."""
    is_flipped = (plain * advantages < 0) & (advantages.abs() > _ZERO)
    flips = is_flipped.float().where(plain.abs() > _ZERO, torch.nan)
    return {SIGN_FLIPS: flips, ADVANTAGE_CHANGE: (advantages - plain).abs()}


def answer_spread(groups: Groups, advantages: Tensor) -> Tensor:
    """K_eff of the groups that have one: with a readable answer, and with rewards that differ.

    In a group of equal rewards, stock TRL's advantages are rounding errors.
    """
    has_meaning = has_signal(groups.rewards)
    if groups.readable is not None:
        has_meaning &= groups.readable.any(1)
    return effective_answer_sets(advantages, groups.require("answer_ids"))[has_meaning]


def log_reward_shaping(groups: Groups, shaped_rewards: Tensor) -> None:
    groups.log("shaping/reward", shaped_rewards)
    groups.log("shaping/inverted_groups", inverted_groups(groups.rewards, shaped_rewards)[has_signal(groups.rewards)])


def changes_in(groups: Groups, advantages: Tensor) -> dict[str, Tensor]:
    """`changes_from_plain` for the scored rollouts, or for their turns if `advantages` has one for each."""
    plain = plain_advantages(groups)
    counted = ~groups.rewards.isnan()
    if advantages.dim() == 3:
        plain = plain[..., None].expand_as(advantages)
        counted = counted[..., None] & groups.require("turn_mask")
    return changes_from_plain(plain[counted], advantages[counted])


def log_changes(groups: Groups, advantages: Tensor) -> None:
    for name, values in changes_in(groups, advantages).items():
        groups.log(name, values)
