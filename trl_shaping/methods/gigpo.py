"""Group-in-group policy optimisation (Feng et al., arXiv 2505.10978)."""

from dataclasses import dataclass
from itertools import chain

import torch
from torch import Tensor

from .._utils.errors import InputError, require_positive
from ..functional.groups import EPSILON, rounding_tolerance
from ..rollouts.groups import Groups
from .base import ShapingMethod


@dataclass(kw_only=True)
class GiGPO(ShapingMethod):
    """Credits each turn against the group's other turns from the same observation (Feng et al., 2025).

    A + weight · (G - mean G) / (std G + ε), with the turn's return G = Σ gamma^k r_(t+k).

    The mean and the sample std are over the group's turns with that observation, also where one rollout has several.
    There is no division if `scale_rewards` is "none". A set of one turn, or of equal returns, adds 0. It also acts on
    groups of equal rewards, where it favours the quicker way.

    It departs from the authors' code in two ways. A is the run's own advantage, in which each rollout counts once,
    whereas they take the mean and the std over turns, so that a long episode counts more. And by default they divide
    neither term by its std, which here is `scale_rewards="none"`.

    Args:
        gamma: The discount for each further turn.
        weight: The size of the turn's term, beside the rollout's advantage.
    """

    gamma: float = 0.95
    weight: float = 1.0
    needs = ("turns",)
    acts_on_level_groups = True

    def __post_init__(self) -> None:
        require_positive(float, or_zero=True, gamma=self.gamma, weight=self.weight)
        if self.gamma > 1:
            raise InputError(f"gamma must be at most 1, but got {self.gamma}.")

    def live_groups(self, groups: Groups, live: Tensor) -> Tensor:
        # `MethodStack` adds each group in which a turn has an advantage.
        return live

    def turn_advantages(self, groups: Groups, advantages: Tensor) -> Tensor:
        returns = groups.require("turn_rewards").double().clone()
        for turn in reversed(range(returns.size(2) - 1)):
            returns[..., turn] += self.gamma * returns[..., turn + 1]
        # A set is the turns of one group that had the same observation.
        numbers: dict[tuple[int, str], int] = {}
        set_of_turn = []
        for group, episodes in enumerate(groups.turns or ()):
            for turn_taken in chain(*episodes):
                set_of_turn.append(numbers.setdefault((group, turn_taken.observation), len(numbers)))
        counted = groups.require("turn_mask") & groups.scored[..., None]
        sets = torch.tensor(set_of_turn)[counted[groups.turn_mask]]

        def over_sets(values: Tensor, how: str) -> Tensor:
            return values.new_zeros(len(numbers)).scatter_reduce(0, sets, values, how, include_self=False)[sets]

        values = returns[counted]
        term = values - over_sets(values, "mean")
        if groups.scale_rewards != "none":
            variance = over_sets(term.square(), "sum") / (over_sets(torch.ones_like(values), "sum") - 1)
            term = term / (variance.sqrt() + EPSILON)
        spread = over_sets(values, "amax") - over_sets(values, "amin")
        differs = spread > rounding_tolerance(values[:, None])[:, 0]
        added = self.weight * term.where(differs, 0)
        return advantages.index_put((counted,), added.to(advantages), accumulate=True)
