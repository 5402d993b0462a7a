"""EARS as a shaping method."""

from collections.abc import Collection
from dataclasses import dataclass

import torch
from torch import Tensor

from .._utils.errors import InputError
from ..functional.ears import DEFAULT_ALPHA, DEFAULT_DECAY, ears_advantages, ears_alpha
from ..functional.groups import has_signal
from ..rollouts.groups import Groups
from .base import Setup, ShapingMethod

# Dividing by σ_w gives up to 3,123 in a group of 32. The paper's groups of 8 reach 9.0, so they stay exact.
_MAX_SCALED_ADVANTAGE = 10.0


@dataclass(kw_only=True)
class EARS(ShapingMethod):
    """Weights a group's baseline and scale towards its most uncertain rollouts (Li et al., 2026).

    A = (r - μ_w) / (σ_w + ε), with w ∝ exp(-α · uncertainty rank) and α = α₀ (1 - γ s/S), clamped at 0. At α = 0 the
    weights are equal, and A is GRPO's advantage with the population std.

    Args:
        alpha: α₀, which says how strongly the weights favour uncertain rollouts at step 0.
        decay: γ. α reaches 0 after 1/γ of the run. 0 keeps α constant, and infinity makes it 0 from the start.
        top_k: How many of the likeliest tokens a token's entropy is taken over. The paper gives no number, and 20 is
            the most that vLLM returns by default.
        unbiased_std: Divide the weighted variance by 1 - Σw², so that α = 0 gives TRL's advantage.
        max_advantage: Clip the advantages to plus or minus this. By default the limit is 10 if they are divided by the
            std, and there is none otherwise. Infinity lifts the limit.
    """

    alpha: float = DEFAULT_ALPHA
    decay: float = DEFAULT_DECAY
    top_k: int = ShapingMethod.top_k
    unbiased_std: bool = False
    max_advantage: float | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.top_k, int) or self.top_k < 2:
            raise InputError(f"EARS's top_k must be a whole number of at least 2, but got {self.top_k}.")
        # The equations check the other fields.
        alpha = ears_alpha(0, 1, self.alpha, self.decay)
        self._advantages(torch.zeros(1, 2), torch.zeros(1, 2), alpha, scale=True)

    @property
    def needs(self) -> Collection[str]:
        return {"uncertainty"}

    def check(self, setup: Setup) -> None:
        setup.require_summed_rewards(self, "its weighted mean and std are those of one group")
        if setup.scale_rewards == "batch":
            raise InputError(
                'scale_rewards="batch" has no meaning with EARS, whose weights exist only within a group. '
                'Use "group" or "none".'
            )

    def groups_to_shape(self, rewards: Tensor) -> Tensor:
        return has_signal(rewards)

    def compute_advantages(self, groups: Groups) -> Tensor:
        alpha = ears_alpha(groups.step, groups.total_steps, self.alpha, self.decay)
        groups.log("ears/alpha", alpha)
        if groups.uncertainty is not None:
            groups.log("ears/uncertainty", groups.uncertainty)
        elif alpha > 0:
            raise ValueError("EARS needs each rollout's uncertainty, but groups.uncertainty is None.")
        uncertainty = torch.zeros_like(groups.rewards) if groups.uncertainty is None else groups.uncertainty
        return self._advantages(groups.rewards, uncertainty, alpha, scale=groups.scale_rewards != "none")

    def _needs_nothing_at(self, step: int, total_steps: int) -> bool:
        # A subclass may read the uncertainty for its own ends.
        return type(self) is EARS and ears_alpha(step, total_steps, self.alpha, self.decay) == 0

    def _advantages(self, rewards: Tensor, uncertainty: Tensor, alpha: float, scale: bool) -> Tensor:
        limit = self.max_advantage
        if limit is None and scale:
            limit = _MAX_SCALED_ADVANTAGE
        return ears_advantages(
            rewards, uncertainty, alpha, unbiased_std=self.unbiased_std, scale=scale, max_advantage=limit
        )
