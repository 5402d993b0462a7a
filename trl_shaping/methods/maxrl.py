"""MaxRL (Tajwar et al., arXiv 2602.02710)."""

from dataclasses import dataclass

from torch import Tensor

from ..rollouts.groups import Groups
from .base import ShapingMethod


@dataclass(kw_only=True)
class MaxRL(ShapingMethod):
    """Gives more weight to the prompts that are seldom solved (Tajwar et al., 2026).

    A = (c - mean c) / mean c, with c the correctness, so that a rare success weighs more.

    That is 0 in a group that is all right or all wrong. The reward cannot take the place of c, because a negative mean
    would flip the signs. Any other rewards are added, less their group's mean.
    """

    needs = ("correct",)
    reads_rewards = False

    def live_groups(self, groups: Groups, live: Tensor) -> Tensor:
        return groups.right.any(1) & groups.wrong.any(1)

    def compute_advantages(self, groups: Groups) -> Tensor:
        right = groups.right
        judged = groups.right | groups.wrong
        successes = right.sum(1, keepdim=True).double()
        advantages = right * judged.sum(1, keepdim=True) / successes - 1
        return advantages.where(judged & (successes > 0), 0).float() + groups.other_advantages
