"""The rewards as `GRPOTrainer` is given them for one batch: each gate before what it gates."""

import asyncio
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from ..rewards.calling import RewardCalls
from ..rewards.classifier import ClassifierReward
from ..rewards.entries import RewardEntry, calling_order
from ..rollouts.record import Rollouts


class TRLRewards:
    """TRL runs a reward model itself, on the whole batch, unless its entry asks for more or it is a gate.

    Args:
        tokenizers: TRL's `reward_processing_classes`.
        are_models_sharded: Each pass of a reward model needs every rank.
    """

    def __init__(
        self,
        batch: Rollouts,
        entries: Sequence[RewardEntry],
        gates: dict[int, int],
        tokenizers: Sequence[PreTrainedTokenizerBase | None],
        are_models_sharded: bool,
    ) -> None:
        self._entries = list(entries)
        self._tokenizers = tokenizers
        for place, entry in enumerate(entries):
            is_ours = entry.sources or entry.clip or entry.gate or place in gates.values()
            if is_ours and isinstance(entry.function, torch.nn.Module):
                function = ClassifierReward(entry.function, tokenizers[place], are_models_sharded)
                self._entries[place] = replace(entry, function=function)
        self._order = calling_order(gates, len(entries))
        self.calls = RewardCalls(batch, self._entries, gates)

    def attributes(self, loop: asyncio.AbstractEventLoop | None) -> dict[str, list[Any]]:
        """What takes the place of the trainer's own lists while it scores. `loop` runs its async functions."""
        functions = []
        for place in self._order:
            function = self._entries[place].function
            functions.append(function if isinstance(function, torch.nn.Module) else self.calls.for_trl(place, loop))
        return {
            "reward_funcs": functions,
            "reward_func_names": [self._entries[place].name for place in self._order],
            "reward_processing_classes": [self._tokenizers[place] for place in self._order],
        }

    def in_given_order(self, scores: Tensor) -> Tensor:
        """The scores with their columns in the user's order, from TRL's, which are in the order of the calls."""
        if self._order == sorted(self._order):
            return scores
        return scores[:, [self._order.index(place) for place in range(len(self._order))]]
