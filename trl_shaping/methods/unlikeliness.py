"""The unlikeliness reward (He, Fried and Welleck, arXiv 2506.02355)."""

from dataclasses import dataclass

import torch
from torch import Tensor

from .._utils.errors import require_positive
from ..functional import has_signal
from ..rollouts.groups import Groups
from .base import Setup, ShapingMethod


@dataclass(kw_only=True)
class Unlikeliness(ShapingMethod):
    """Favours the right answers that the policy finds unlikely (He, Fried and Welleck, 2025).

    A correct rollout's reward r becomes r - |r| · strength · rank / G, with rank 0 for the group's least likely.

    For r > 0 that is the paper's r (1 - strength · rank / G). Rollouts of equal log-prob share their mean rank. A group
    that is all right, all wrong or of equal rewards is left alone.

    Args:
        strength: About the share of its reward that the likeliest right rollout loses.
    """

    strength: float = 0.25
    needs = ("correct", "logprobs")

    def __post_init__(self) -> None:
        require_positive(float, or_zero=True, strength=self.strength)

    def check(self, setup: Setup) -> None:
        setup.require_summed_rewards(self, "it takes a share of the reward, and a z-score has no fixed zero")

    def groups_to_shape(self, rewards: Tensor) -> Tensor:
        return has_signal(rewards)

    def shape_rewards(self, groups: Groups) -> Tensor:
        logprobs = groups.require("logprobs").where(groups.scored, torch.nan)
        each = logprobs[:, :, None]
        other = logprobs[:, None, :]
        rank = (other < each).sum(2) + ((other == each).sum(2) - 1) / 2
        cut = groups.rewards.abs() * self.strength * rank / groups.scored.sum(1, keepdim=True)
        is_mixed = groups.wrong.any(1) & has_signal(groups.rewards)
        return groups.rewards - cut.where(groups.right & is_mixed[:, None], 0)
