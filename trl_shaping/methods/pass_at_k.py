"""Pass@k training (Chen et al., arXiv 2508.10751)."""

from dataclasses import dataclass

import torch
from torch import Tensor

from .._utils.errors import InputError, require_positive
from ..rollouts.groups import Groups
from .base import Setup, ShapingMethod


@dataclass(kw_only=True)
class PassAtK(ShapingMethod):
    """Trains for the best of k samples, and not for a single one (Chen et al., 2025).

    The advantage of a rollout for the chance R = 1 - C(G - n, k) / C(G, k) that one of k rollouts is correct.

    With n of G correct, a correct rollout gets (1 - R) / sqrt(R (1 - R)), and a wrong one that times -n / (G - n).
    That is 0 if none is correct or if fewer than k are wrong, since R is then 0 or 1. Any other rewards are added, less
    their group's mean.

    Args:
        k: The number of samples. It must be below `num_generations`.
    """

    k: int = 4
    needs = ("correct",)
    reads_rewards = False

    def __post_init__(self) -> None:
        require_positive(int, k=self.k)

    def check(self, setup: Setup) -> None:
        if self.k >= setup.group_size:
            raise InputError(
                f"PassAtK with k={self.k} has no meaning with num_generations={setup.group_size}: a group needs k "
                "wrong rollouts and a correct one, so every advantage would be 0. Lower k, or raise num_generations."
            )

    def live_groups(self, groups: Groups, live: Tensor) -> Tensor:
        return groups.right.any(1) & (groups.wrong.sum(1) >= self.k)

    def compute_advantages(self, groups: Groups) -> Tensor:
        right = groups.right.sum(1, keepdim=True).double()
        wrong = groups.wrong.sum(1, keepdim=True).double()
        drawn = torch.arange(self.k)
        # This is the chance that k samples are all wrong.
        all_miss = ((wrong - drawn) / (right + wrong - drawn)).prod(1, keepdim=True)
        if_correct = (all_miss / (1 - all_miss)).sqrt()
        advantages = if_correct * (groups.right.double() - groups.wrong * right / wrong)
        return advantages.where((right > 0) & (wrong >= self.k), 0).float() + groups.other_advantages
