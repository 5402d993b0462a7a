"""Weighted-REINFORCE (Zhu et al., arXiv 2506.01347)."""

from dataclasses import dataclass

from torch import Tensor

from .._utils.errors import require_positive
from ..rollouts.groups import Groups
from .base import ShapingMethod


@dataclass(kw_only=True)
class WeightedReinforce(ShapingMethod):
    """Learns mostly from mistakes (Zhu et al., 2025).

    A = `positive_weight` for a correct rollout and -1 for a wrong one, with no baseline.

    Groups that are all right or all wrong are trained on too. A weight of 0 is negative-sample reinforcement. Any
    other rewards are added, less their group's mean.

    Args:
        positive_weight: The advantage of a correct rollout.
    """

    positive_weight: float = 0.1
    needs = ("correct",)
    reads_rewards = False
    acts_on_level_groups = True

    def __post_init__(self) -> None:
        require_positive(float, or_zero=True, positive_weight=self.positive_weight)

    def live_groups(self, groups: Groups, live: Tensor) -> Tensor:
        return (self._term(groups) != 0).any(1)

    def compute_advantages(self, groups: Groups) -> Tensor:
        return self._term(groups) + groups.other_advantages

    def _term(self, groups: Groups) -> Tensor:
        return self.positive_weight * groups.right.float() - groups.wrong.float()
