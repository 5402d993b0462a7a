"""Batch exploration (Song, Kempe and Munos, arXiv 2509.06941)."""

from dataclasses import dataclass

from torch import Tensor

from .._utils.errors import require_positive
from ..rollouts.groups import Groups
from .base import ShapingMethod


@dataclass(kw_only=True)
class RepeatPenalty(ShapingMethod):
    """Pushes down an answer that a group repeats (Song, Kempe and Munos, 2025).

    A - strength · (the number of other rollouts with the same answer) / G.

    A group that is all right is left alone, and one that is all wrong is not. Unreadable answers count as one answer.
    If a group has no readable answer, identical texts count as the same.

    Args:
        strength: The size of the penalty, beside advantages whose std is 1.
    """

    strength: float = 1.0
    needs = ("correct", "answers")
    acts_on_level_groups = True

    def __post_init__(self) -> None:
        require_positive(float, or_zero=True, strength=self.strength)

    def live_groups(self, groups: Groups, live: Tensor) -> Tensor:
        return live | (self._penalty(groups) != 0).any(1)

    def shape_advantages(self, groups: Groups, advantages: Tensor) -> Tensor:
        return advantages - self._penalty(groups)

    def _penalty(self, groups: Groups) -> Tensor:
        ids = groups.require("answer_ids")
        scored = groups.scored
        others = ((ids[:, :, None] == ids[:, None, :]) & scored[:, None, :]).sum(2) - 1
        is_all_right = groups.right.any(1, keepdim=True) & ~groups.wrong.any(1, keepdim=True)
        return (self.strength * others / scored.sum(1, keepdim=True)).where(scored & ~is_all_right, 0)
