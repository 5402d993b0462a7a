"""Max-variance down-sampling (Xu, Savani, Fang and Kolter, arXiv 2504.13818)."""

import zlib
from dataclasses import dataclass

import torch
from torch import Tensor

from .._utils.errors import InputError
from ..rollouts.groups import Groups
from .base import Setup, ShapingMethod


@dataclass(kw_only=True)
class PODS(ShapingMethod):
    """Trains only on the rollouts of a group whose rewards differ most (Xu et al., 2025).

    It trains on `keep` rollouts of each group: the i highest and keep - i lowest, for the i of greatest variance.

    The advantages are computed among those alone, and the others leave the loss. A group with at most `keep` scored
    rollouts keeps them all. Equal rewards are ordered by a hash of the step and the text, or with no texts by position.

    Args:
        keep: How many rollouts of each group stay in the loss.
    """

    keep: int
    needs = ("texts",)

    def __post_init__(self) -> None:
        if type(self.keep) is not int or self.keep < 2:
            raise InputError(f"PODS's keep must be a whole number of at least 2, but got {self.keep!r}.")

    def check(self, setup: Setup) -> None:
        if self.keep > setup.group_size:
            raise InputError(f"PODS cannot keep {self.keep} rollouts of num_generations={setup.group_size}.")

    def rollouts_to_keep(self, groups: Groups) -> Tensor:
        shuffled = self._tie_breakers(groups).argsort(dim=1, stable=True)
        # Sorting puts the NaNs of unscored rollouts last.
        rewards, order = groups.rewards.double().gather(1, shuffled).sort(dim=1, stable=True)
        count = (~rewards.isnan()).sum(1)[:, None, None]
        place = torch.arange(rewards.size(1))
        highest = torch.arange(self.keep + 1)[:, None]
        # Subset i has the i highest rewards and the keep - i lowest. The shape is [groups, i, place].
        subsets = ((place < self.keep - highest) | (place >= count - highest)) & (place < count)
        values = rewards[:, None, :].where(subsets, torch.nan)
        variances = (values - values.nanmean(2, keepdim=True)).square().nansum(2)
        best = subsets[torch.arange(len(rewards)), variances.argmax(1)]
        original_places = shuffled.gather(1, order)
        return torch.zeros_like(best).scatter(1, original_places, best)

    def _tie_breakers(self, groups: Groups) -> Tensor:
        """A pseudo-random number for each rollout. Copies of a text are numbered, so that all have the same chance."""
        if groups.texts is None:
            return torch.zeros_like(groups.rewards)
        checksums = torch.tensor(
            [[zlib.crc32(text.encode(errors="replace")) for text in texts] for texts in groups.texts]
        )
        copy_numbers = (checksums[:, :, None] == checksums[:, None, :]).tril().sum(2)
        lots = zip(checksums.flatten().tolist(), copy_numbers.flatten().tolist(), strict=True)
        return torch.tensor([hash((groups.step, *lot)) for lot in lots]).view_as(checksums)
