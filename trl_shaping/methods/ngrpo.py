"""NGRPO's advantage calibration (arXiv 2509.18851)."""

import math
import warnings
from dataclasses import dataclass

import torch
from torch import Tensor

from .._utils.errors import InputError
from ..functional import grpo_advantages, has_signal
from ..rollouts.groups import Groups
from .base import Setup, ShapingMethod


@dataclass(kw_only=True)
class NGRPO(ShapingMethod):
    """Gives a gradient also to groups in which every rollout fails (Nan et al., 2025).

    GRPO's advantages, with one imagined rollout of reward `max_reward` in each group's mean and std.

    A level group under the maximum is pushed down, by the same amount however far under it is. One at it gets 0.
    Where a reward is above `max_reward`, the imagined rollout gets the group's highest reward.

    Args:
        max_reward: The highest total reward that a rollout can earn.
    """

    max_reward: float = 1.0
    acts_on_level_groups = True

    def __post_init__(self) -> None:
        if type(self.max_reward) not in (int, float) or not math.isfinite(self.max_reward):
            raise InputError(f"max_reward must be a finite number, but got {self.max_reward!r}.")

    def check(self, setup: Setup) -> None:
        setup.require_summed_rewards(self, "a sum of z-scores has no fixed max_reward")

    def live_groups(self, groups: Groups, live: Tensor) -> Tensor:
        return live | has_signal(self._with_imagined(groups))

    def compute_advantages(self, groups: Groups) -> Tensor:
        rewards = self._with_imagined(groups)
        imagined = rewards[:, -1:]
        if has_signal(torch.cat([imagined, torch.full_like(imagined, self.max_reward)], 1)).any():
            warnings.warn(
                f"A reward is above NGRPO's max_reward of {self.max_reward}. Set max_reward to the highest weighted "
                "sum that a rollout can earn, with what earlier methods add.",
                stacklevel=1,
            )
        return grpo_advantages(rewards, groups.scale_rewards)[:, :-1].where(groups.scored, 0)

    def _with_imagined(self, groups: Groups) -> Tensor:
        imagined = groups.rewards.nan_to_num(-torch.inf).amax(1, keepdim=True).clamp(min=self.max_reward)
        return torch.cat([groups.rewards, imagined], 1).where(groups.scored.any(1, keepdim=True), torch.nan)
