"""A batch of whole groups, as a method is given it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from itertools import chain
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from .._utils.errors import InputError
from ..functional import grpo_advantages


class Turn(NamedTuple):
    """A run of tokens that the policy generated. A plain completion has one turn.

    Attributes:
        observation: The text just before it that the policy did not write. For the first turn it is the prompt.
        text: What the policy wrote.
        length: Its number of tokens.
    """

    observation: str
    text: str
    length: int


@dataclass(frozen=True, kw_only=True)
class Groups:
    """A batch of whole groups, the same on every rank. Tensors are on the CPU and shaped [groups, group_size].

    A signal is there if a method `needs` it, and may be None otherwise. Each method gets its own copy of the tensors.

    Attributes:
        rewards: The weighted sum of the reward functions, as shaped so far. NaN if every function returned None.
        rewards_by_function: Each reward function's unweighted values, by its logged name.
        correct: 1.0 or 0.0, by the correctness reward alone. NaN where that reward returned None.
        other_rewards: The weighted sum of the reward functions apart from those that say what is correct.
        uncertainty: The mean top-k token entropy.
        logprobs: The mean token log-prob under the policy that sampled.
        answer_ids: Integers that are equal within a group for equivalent answers. In a group with no readable answer,
            they are equal for identical texts.
        answer_keys: Integers that are equal for equivalent answers, also between groups and steps.
        readable: False where a rollout has no readable answer. None stands for all true.
        embeddings: [groups, group_size, dim].
        lengths: The number of tokens that the policy generated.
        loss_lengths: The number of tokens that the loss counts: 0 for a masked rollout. None stands for `lengths`.
        texts: `texts[group][rollout]` is what the policy wrote.
        prompt_keys: For each group, a string that its prompt has in any step or process.
        rows: For each group, its row of the data set.
        turns: `turns[group][rollout]` is a list of `Turn`.
        turn_mask: [groups, group_size, most turns]: true for the turns that there are.
        turn_rewards: Shaped like `turn_mask`. They are weighted, and add up to the rewards before any shaping.
        sources: For each group, the value in its row's `source_column`, if the run has one.
        step: Optimiser steps taken so far.
        total_steps: Optimiser steps in the whole run.
        scale_rewards: TRL's setting of that name.
        is_training: False in evaluation, where a method should leave its state alone.
        metrics: What methods have logged for this batch with `log`.
        columns: What methods have recorded for this batch with `record`.
    """

    rewards: Tensor
    rewards_by_function: Mapping[str, Tensor] = field(default_factory=dict)
    correct: Tensor | None = None
    other_rewards: Tensor | None = None
    uncertainty: Tensor | None = None
    logprobs: Tensor | None = None
    answer_ids: Tensor | None = None
    answer_keys: Tensor | None = None
    readable: Tensor | None = None
    embeddings: Tensor | None = None
    lengths: Tensor | None = None
    loss_lengths: Tensor | None = None
    texts: Sequence[Sequence[str]] | None = None
    prompt_keys: Sequence[str] | None = None
    rows: Sequence[Mapping[str, Any]] | None = None
    turns: Sequence[Sequence[Sequence[Turn]]] | None = None
    turn_mask: Tensor | None = None
    turn_rewards: Tensor | None = None
    sources: Sequence[str] | None = None
    step: int = 0
    total_steps: int = 1
    scale_rewards: str = "group"
    is_training: bool = True
    metrics: dict[str, float] = field(default_factory=dict)
    columns: dict[str, Tensor] = field(default_factory=dict)

    @property
    def scored(self) -> Tensor:
        """True for the rollouts to shape: those with a reward, in a group that has at least two such."""
        has_reward = ~self.rewards.isnan()
        return has_reward & (has_reward.sum(1, keepdim=True) > 1)

    @property
    def right(self) -> Tensor:
        """True for the scored rollouts that are correct."""
        return self.scored & (self.require("correct") == 1)

    @property
    def wrong(self) -> Tensor:
        """True for the scored rollouts that are not correct. One whose `correct` is NaN is neither right nor wrong."""
        return self.scored & (self.require("correct") == 0)

    @property
    def other_advantages(self) -> Tensor:
        """`other_rewards` less their group's mean. A method that goes by correctness adds this to train them too."""
        if self.other_rewards is None:
            return torch.zeros_like(self.rewards)
        return grpo_advantages(self.other_rewards.where(self.scored, torch.nan), "none")

    def require(self, name: str) -> Tensor:
        """The tensor in the field of this name, or an error if it is None."""
        values: Tensor | None = getattr(self, name)
        if values is None:
            raise InputError(f"A method reads groups.{name}, which is None. Name its signal in `needs`, or pass it.")
        return values

    def record(self, name: str, values: Tensor) -> None:
        """Add a column to the rollout log, from a value for each rollout. NaN is stored as null."""
        if values.shape != self.rewards.shape:
            raise ValueError(f"'{name}' must be shaped {list(self.rewards.shape)}, but got {list(values.shape)}.")
        self.columns[name] = values.clone()

    def log(self, name: str, values: Tensor | float) -> None:
        """Report the mean of `values` beside TRL's metrics. NaNs are left out."""
        mean = torch.as_tensor(values, dtype=torch.float64).nanmean()
        if not mean.isnan():
            self.metrics[name] = mean.item()

    def _without(self, dropped: Tensor) -> Self:
        """These groups, with the dropped rollouts unscored and out of the loss."""
        counted = self.lengths if self.loss_lengths is None else self.loss_lengths
        return replace(
            self,
            rewards=self.rewards.masked_fill(dropped, torch.nan),
            correct=None if self.correct is None else self.correct.float().masked_fill(dropped, torch.nan),
            loss_lengths=None if counted is None else counted.masked_fill(dropped, 0),
        )


@dataclass(frozen=True)
class Shaped:
    """What the methods made of a batch of groups.

    Attributes:
        kept: False for the rollouts that leave the loss.
        turn_advantages: Take the place of `advantages` in the loss, if a method gives them.
    """

    rewards: Tensor
    kept: Tensor
    advantages: Tensor
    turn_advantages: Tensor | None = None


def plain_advantages(groups: Groups) -> Tensor:
    """GRPO's advantages, with the run's scaling."""
    return grpo_advantages(groups.rewards, groups.scale_rewards)


def chosen_groups(batches: Sequence[Groups], numbers: Sequence[int]) -> Groups:
    """One batch of the groups with these numbers, which count through all `batches`. It has no metrics yet."""

    def chosen(parts: list[Any]) -> Any:
        first = parts[0]
        if isinstance(first, Tensor):
            # A batch with nothing to embed has narrower embeddings than the others.
            width = max(part.size(-1) for part in parts)
            return torch.cat([pad(part, (0, width - part.size(-1))) for part in parts])[list(numbers)]
        if isinstance(first, Mapping):
            return {name: chosen([part[name] for part in parts]) for name in first}
        if isinstance(first, list | tuple):
            joined = list(chain(*parts))
            return [joined[number] for number in numbers]
        return first

    names = [declared.name for declared in fields(Groups) if declared.name not in ("metrics", "columns")]
    return Groups(**{name: chosen([getattr(batch, name) for batch in batches]) for name in names})
