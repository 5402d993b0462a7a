"""From the reward functions' values to the rewards of whole groups."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from ..functional import grpo_advantages
from .correctness import Correctness, Roles, unknown_correctness
from .groups import Groups


@dataclass(frozen=True)
class Scoring:
    """How a run adds up its reward functions and judges correctness.

    Attributes:
        weights: By the rewards' logged names, in TRL's order.
        normalizes: TRL's "normalize_then_sum", which adds z-scores and then divides by the batch's std.
        correctness_needed_by: A method or a setting for which an ambiguous verdict is an error.
    """

    weights: Mapping[str, float]
    scale_rewards: str = "group"
    normalizes: bool = False
    correctness: Correctness | None = None
    roles: Roles = field(default_factory=dict)
    correctness_needed_by: str | None = None

    def by_function(self, scores: Tensor, group_size: int) -> dict[str, Tensor]:
        """From TRL's [rollouts, functions] to each function's [groups, group_size]."""
        return {name: column.reshape(-1, group_size) for name, column in zip(self.weights, scores.T, strict=True)}

    def total(self, by_function: Mapping[str, Tensor]) -> Tensor:
        """The weighted sum, as TRL logs it."""
        values = torch.stack(list(by_function.values()), dim=2)
        weights = torch.tensor(list(self.weights.values()))
        return weighted_rewards(values.flatten(0, 1), weights, list(self.weights)).view(values.shape[:2])

    def groups(self, by_function: Mapping[str, Tensor], total: Tensor) -> Groups:
        """Groups that have their rewards and their correctness, and no other signal yet."""
        groups = Groups(rewards=total, rewards_by_function=by_function, scale_rewards=self.scale_rewards)
        if self.normalizes:
            z_scores = {name: grpo_advantages(values) for name, values in by_function.items()}
            groups = replace(groups, rewards=self.total(z_scores).where(~total.isnan(), total), scale_rewards="batch")
        if self.correctness is None:
            return groups
        if self.correctness_needed_by and self.correctness.is_ambiguous(by_function).any():
            raise unknown_correctness(self.correctness_needed_by, self.correctness.rewards)
        other_weights = {**self.weights, **dict.fromkeys(self.correctness.rewards, 0.0)}
        return replace(
            groups,
            correct=torch.from_numpy(self.correctness.verdicts(by_function)),
            other_rewards=replace(self, weights=other_weights).total(by_function),
        )


def weighted_rewards(scores: Tensor, weights: Tensor, names: Sequence[str]) -> Tensor:
    """TRL's total of [rollouts, functions]: NaN counts as 0, unless every function gave it."""
    for name, column in zip(names, scores.T, strict=True):
        if column.isinf().any():
            raise ValueError(f"The reward function '{name}' returned an infinite reward. Return a number or None.")
    total = (scores * weights).nansum(1)
    return total.masked_fill(scores.isnan().all(1), torch.nan)
