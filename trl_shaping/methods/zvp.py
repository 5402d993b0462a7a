"""RL-ZVP (Le et al., arXiv 2509.21880)."""

from dataclasses import dataclass

import torch
from torch import Tensor

from .._utils.errors import require_positive
from ..rollouts.groups import Groups
from .base import ShapingMethod, Tokens


@dataclass(kw_only=True)
class ZVP(ShapingMethod):
    """Gives a gradient to groups that are all right or all wrong, from each token's entropy H (Le et al., 2025).

    A token of an all-right group gains alpha · H, and one of an all-wrong group -alpha · (its rollout's highest H - H).
    That is added to the rollout's advantage, which is 0 unless another reward or method tells the rollouts apart.

    Args:
        alpha: The size of the term.
    """

    alpha: float = 0.1
    needs = ("correct",)
    acts_on_level_groups = True

    def __post_init__(self) -> None:
        require_positive(float, or_zero=True, alpha=self.alpha)

    def live_groups(self, groups: Groups, live: Tensor) -> Tensor:
        return live | (self.alpha * self._side(groups) != 0).any(1)

    def shape_advantages(self, groups: Groups, advantages: Tensor) -> Tensor:
        groups.record("zvp_side", self._side(groups))
        return advantages

    def token_advantages(self, tokens: Tokens) -> Tensor:
        side = tokens.rollout["zvp_side"]
        entropies = tokens.entropies.where(tokens.mask, 0)
        below_highest = entropies.amax(1, keepdim=True) - entropies
        return tokens.advantages + self.alpha * side * torch.where(side > 0, entropies, below_highest)

    def _side(self, groups: Groups) -> Tensor:
        """1 in a group that is all right, -1 in one that is all wrong, and 0 in a mixed one."""
        is_mixed = groups.right.any(1, keepdim=True) & groups.wrong.any(1, keepdim=True)
        return (groups.right.float() - groups.wrong.float()).where(~is_mixed, 0)
