"""The length penalty of Kimi k1.5 (Kimi Team, arXiv 2501.12599)."""

from dataclasses import dataclass

import torch
from torch import Tensor

from .._utils.errors import require_positive
from ..functional import grpo_advantages
from ..rollouts.groups import Groups
from .base import ShapingMethod


@dataclass(kw_only=True)
class LengthPenalty(ShapingMethod):
    """Favours the shorter completions of a group (Kimi k1.5, 2025).

    A + weight · (t - mean t), with t = 0.5 - (L - min L) / (max L - min L), or min(0, t) for a wrong rollout.

    A group of equal lengths is left alone. The paper adds the term to the reward, which gives the same result where
    rewards are not scaled. Dividing by a group's std would cancel the weight wherever only the lengths differ.

    Args:
        weight: The size of the length term, beside the advantage.
    """

    weight: float = 0.1
    needs = ("correct", "lengths")

    @property
    def acts_on_level_groups(self) -> bool:  # type: ignore[override]
        return self.weight > 0

    def __post_init__(self) -> None:
        require_positive(float, or_zero=True, weight=self.weight)

    def live_groups(self, groups: Groups, live: Tensor) -> Tensor:
        return live | (self._term(groups) != 0).any(1)

    def shape_advantages(self, groups: Groups, advantages: Tensor) -> Tensor:
        return advantages + self._term(groups)

    def _term(self, groups: Groups) -> Tensor:
        lengths = groups.require("lengths").to(groups.rewards.dtype)
        scored = groups.scored
        shortest = lengths.where(scored, torch.inf).amin(1, keepdim=True)
        span = lengths.where(scored, -torch.inf).amax(1, keepdim=True) - shortest
        term = (0.5 - (lengths - shortest) / span).where(span > 0, 0)
        term = term.where(groups.right, 0) + term.clamp(max=0).where(groups.wrong, 0)
        return self.weight * grpo_advantages(term.where(scored, torch.nan), "none")
