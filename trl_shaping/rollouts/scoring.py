"""From the reward functions' values to a rollout's reward and its correctness."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from .._utils.errors import InputError, require_known
from .._utils.names import as_list
from ..functional import grpo_advantages

DEFAULT_THRESHOLD = 1.0
CORRECTNESS, PROCESS = "correctness", "process"
# With no `reward_role`, only the names of TRL's correctness rewards and of ours say what a reward is.
_KNOWN_NAME = re.compile(r"(set_correctness|exact_set|math_correctness|accuracy|reasoning_accuracy)_reward(_\d+)?")
Roles = Mapping[str, str]  # by a reward's logged name, for those that have one


@dataclass(frozen=True)
class Correctness:
    """A rollout is correct if the reward of this name is at least `threshold`. Of several, the first value counts.

    Attributes:
        is_exclusive: The rewards were not named by the user, so a rollout that several of them score is not judged.
    """

    reward: str | Sequence[str]
    threshold: float = DEFAULT_THRESHOLD
    is_exclusive: bool = False

    @property
    def rewards(self) -> list[str]:
        return as_list(self.reward)

    def scores(self, rewards_by_function: Mapping[str, Tensor]) -> Tensor:
        columns = [rewards_by_function[name] for name in self.rewards]
        first = reduce(lambda so_far, values: values.where(so_far.isnan(), so_far), columns)
        return first.masked_fill(self.is_ambiguous(rewards_by_function), torch.nan)

    def is_ambiguous(self, rewards_by_function: Mapping[str, Tensor]) -> Tensor:
        return (
            torch.stack([~rewards_by_function[name].isnan() for name in self.rewards]).sum(0) > 1
        ) & self.is_exclusive

    def of(self, rewards_by_function: Mapping[str, Tensor]) -> Tensor:
        values = self.scores(rewards_by_function)
        return (values >= self.threshold).float().where(~values.isnan(), torch.nan)


@dataclass(frozen=True)
class Scoring:
    """How a run makes `Groups` of its reward functions' values. `weights` is by their logged names.

    Attributes:
        correctness_needed_by: A method or a setting for which an ambiguous verdict is an error.
    """

    weights: Mapping[str, float]
    scale_rewards: str
    normalizes: bool
    correctness: Correctness | None
    roles: Roles = field(default_factory=dict)
    correctness_needed_by: str | None = None

    def by_function(self, rewards_per_func: Tensor, group_size: int) -> dict[str, Tensor]:
        return {
            name: column.reshape(-1, group_size) for name, column in zip(self.weights, rewards_per_func.T, strict=True)
        }

    def total(self, by_function: Mapping[str, Tensor]) -> Tensor:
        """The weighted sum, as TRL logs it."""
        values = torch.stack(list(by_function.values()), dim=2)
        weights = torch.tensor(list(self.weights.values()))
        return weighted_rewards(values.flatten(0, 1), weights, list(self.weights)).view(values.shape[:2])

    def group_fields(self, by_function: Mapping[str, Tensor], rewards: Tensor) -> dict[str, Any]:
        """`rewards` is the total. TRL's "normalize_then_sum" adds z-scores instead, and divides by the batch's std."""
        if self.correctness_needed_by and self.correctness and self.correctness.is_ambiguous(by_function).any():
            raise unknown_correctness(self.correctness_needed_by, self.correctness.rewards)
        if self.normalizes:
            rewards = self.total({k: grpo_advantages(v) for k, v in by_function.items()}).where(
                ~rewards.isnan(), rewards
            )
        return {
            "rewards": rewards,
            "rewards_by_function": by_function,
            "correct": self.correctness.of(by_function) if self.correctness else None,
            "other_rewards": self._other_rewards(by_function),
            "scale_rewards": "batch" if self.normalizes else self.scale_rewards,
        }

    def _other_rewards(self, by_function: Mapping[str, Tensor]) -> Tensor | None:
        if self.correctness is None:
            return None
        other_weights = {**self.weights, **dict.fromkeys(self.correctness.rewards, 0.0)}
        return replace(self, weights=other_weights).total(by_function)


def no_reward(completions: Sequence[Any], **kwargs: Any) -> list[float]:
    """TRL needs a reward function, also where a method makes the rewards."""
    return [0.0] * len(completions)


def role_by_name(name: str) -> str | None:
    return CORRECTNESS if _KNOWN_NAME.fullmatch(name) else None


def roles_in_log(notes: Mapping[str, Any], names: Iterable[str]) -> Roles:
    """A log of version 1 or 2, and another trainer's, has only the rewards' names to go by."""
    if "roles" in notes:
        return dict(notes["roles"])
    guesses = {n: "shaped" if n.startswith("vane_") else role_by_name(n) or PROCESS * (PROCESS in n) for n in names}
    return {name: role for name, role in guesses.items() if role}


def known_correctness_rewards(weights: Mapping[str, float], roles: Roles) -> list[str]:
    """One with weight 0 counts only if all have."""
    known = [name for name in weights if roles.get(name) == CORRECTNESS]
    return [name for name in known if weights[name]] or known[:1]


def find_correctness(
    weights: Mapping[str, float], roles: Roles, named: str | Sequence[str] | None, threshold: float
) -> Correctness | None:
    """The named rewards, or else the known correctness rewards, or else the only reward. None if there is none."""
    if named:
        for name in as_list(named):
            require_known("correctness_reward", name, weights)
        return Correctness(named if len(as_list(named)) > 1 else as_list(named)[0], threshold)
    if known := known_correctness_rewards(weights, roles):
        return Correctness(known[0], threshold) if len(known) == 1 else Correctness(known, threshold, is_exclusive=True)
    weighted = [name for name in weights if weights[name]] or list(weights)
    # A threshold says nothing of correctness on a shaped reward, or on a judge's scores within a group.
    is_plain = len(weighted) == 1 and weighted != [no_reward.__name__] and roles.get(weighted[0]) in (None, PROCESS)
    return Correctness(weighted[0], threshold) if is_plain else None


def unknown_correctness(needed_by: str, names: Sequence[str]) -> InputError:
    return InputError(
        f"{needed_by} needs to know which rollouts are correct, and it is ambiguous which reward says so. Set "
        f"correctness_reward to one of: {', '.join(names)}. It may also be a list."
        if list(names) != [no_reward.__name__]
        else f"{needed_by} needs to know which rollouts are correct, but the run has no reward function."
    )


def weighted_rewards(rewards_per_func: Tensor, weights: Tensor, names: Sequence[str]) -> Tensor:
    """TRL's total of [rollouts, functions]: NaN counts as 0, unless every function gave it."""
    infinite = [name for name, column in zip(names, rewards_per_func.T, strict=True) if column.isinf().any()]
    if infinite:
        raise ValueError(f"The reward function '{infinite[0]}' returned an infinite reward. Return a number or None.")
    total = (rewards_per_func * weights).nansum(1)
    return total.masked_fill(rewards_per_func.isnan().all(1), torch.nan)
