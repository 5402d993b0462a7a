"""What TRL's loss is given: a generated batch after shaping, and then each of its micro-batches."""

import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from .._utils.ranks import gather, rank
from ..methods import Tokens
from ..methods.engine.entries import MethodEntry
from ..methods.engine.hooks import IS_FOR_TOKEN_METHOD
from ..rollouts.gather import local_rows
from ..rollouts.groups import Groups, Shaped, plain_advantages
from ..rollouts.log import REWARD_PREFIX
from ..rollouts.signals import NUMBERS

LOSS_SCALE = "shaping/loss_scale"
# This holds the width of the prompts in each rollout's generation batch.
PROMPT_WIDTH = "shaping/prompt_width"
TEACHER_LOGPS = "shaping/teacher_logps"
_ROLLOUT_PREFIX = "shaping/rollout/"
_MEANS_OVER_ROLLOUTS = ("grpo", "sapo", "dr_grpo", "luspo")


def loss_mask(inputs: Mapping[str, Any]) -> Tensor:
    """True for the tokens that TRL's loss counts."""
    mask: Tensor = (inputs["completion_mask"] * inputs.get("tool_mask", 1)).bool()
    return mask


def turn_numbers(inputs: Mapping[str, object]) -> Tensor:
    """Each token's turn, counted from 0. A token that the loss does not count has that of the last one that it does."""
    mask = loss_mask(inputs).long()
    starts_a_turn = mask.diff(prepend=mask.new_zeros(len(mask), 1)) > 0
    return (starts_a_turn.cumsum(1) - 1).clamp(min=0)


def trim_like_trl(inputs: dict[str, Any]) -> None:
    """TRL cuts a micro-batch to its longest completion, but only in the entries that it knows to be per token."""
    for key in ("advantages", TEACHER_LOGPS):
        if key in inputs and inputs[key].dim() == 2:
            inputs[key] = inputs[key][:, : inputs["completion_ids"].size(1)]


def prompt_widths(inputs: Mapping[str, Any]) -> Tensor:
    """TRL counts a token's position from the start of its padded prompt, so a rollout that moves takes this along."""
    ids: Tensor = inputs["prompt_ids"]
    return inputs[PROMPT_WIDTH] if PROMPT_WIDTH in inputs else ids.new_full(ids.shape[:1], ids.size(1))


def loss_scale(inputs: Mapping[str, Any], loss_type: str) -> Tensor | None:
    """Some losses divide by the number of rows, which includes those that a method took out."""
    return inputs.get(LOSS_SCALE) if loss_type in _MEANS_OVER_ROLLOUTS else None


def filler(key: str, pad_token_id: int) -> int:
    """What TRL pads this entry of its batch with."""
    ids = {"prompt_ids": pad_token_id, "completion_ids": pad_token_id, "sampling_mask": -1}
    return ids.get(key, int(key in ("tool_mask", "importance_sampling_ratio")))


def recount_tokens(output: dict[str, Any]) -> dict[str, Any]:
    """TRL's batch with the denominator of its token-mean losses brought up to date. Every rank must call this."""
    tokens = loss_mask(output).sum()
    return output | {"num_items_in_batch": tokens.new_tensor(sum(gather([int(tokens)])))}


def with_shaping(output: dict[str, Any], shaped: Shaped) -> dict[str, Any]:
    """TRL's batch with our advantages, and without the tokens of rollouts that were not kept."""
    output = output | {"advantages": _of_this_rank(shaped.advantages, output)}
    if shaped.turn_advantages is not None:
        first = rank() * len(output["advantages"])
        device = output["advantages"].device
        by_turn = shaped.turn_advantages.flatten(0, 1)[first : first + len(output["advantages"])].to(device)
        output["advantages"] = by_turn.gather(1, turn_numbers(output)) * loss_mask(output)
    if shaped.kept.all():
        return output
    kept = _of_this_rank(shaped.kept, output).bool()
    output["completion_mask"] = output["completion_mask"] * kept[:, None]
    output[LOSS_SCALE] = output["advantages"].new_tensor(shaped.kept.numel() / max(int(shaped.kept.sum()), 1))
    return recount_tokens(output)


def with_rollout_values(output: dict[str, Any], groups: Groups, entry: MethodEntry) -> dict[str, Any]:
    """Adds what `Tokens.rollout` holds, so that TRL shuffles and splits it along with the rollouts."""
    signals = {signal.column: getattr(groups, signal.field) for signal in NUMBERS}
    signals |= {"correct": groups.correct, "reward": groups.rewards, "plain_advantage": plain_advantages(groups)}
    seen = entry.seen_groups(groups.sources)
    if seen is not None:
        signals[IS_FOR_TOKEN_METHOD] = seen[:, None].expand_as(groups.rewards)
    known = {name: column for name, column in signals.items() if column is not None}
    values = groups.columns | known
    for name, column in groups.rewards_by_function.items():
        values[REWARD_PREFIX + name] = column
    return output | {_ROLLOUT_PREFIX + name: _of_this_rank(column, output) for name, column in values.items()}


def _of_this_rank(values: Tensor, output: dict[str, Any]) -> Tensor:
    return local_rows(values, len(output["advantages"])).to(output["advantages"])


@dataclass
class LossInputs:
    """TRL reads `inputs["advantages"]` after its forward pass, so per-token advantages can depend on that pass.

    Attributes:
        is_live: [rollouts]: true for those that went through the model, if others may have been skipped.
        logps, entropies: [rollouts, tokens], once the forward pass has run.
    """

    inputs: dict[str, Any]
    is_live: Tensor | None = None
    logps: Tensor | None = None
    entropies: Tensor | None = None

    @cached_property
    def mask(self) -> Tensor:
        return loss_mask(self.inputs)

    def tokens(self, clip: tuple[float, float], place: tuple[int, ...]) -> Tokens:
        """What a per-token method is given.

        Args:
            clip: TRL's lower and upper ε.
            place: Numbers that identify this micro-batch in the run. They seed the method's generator, so that it
                leaves sampling alone, and draws the same numbers in a resumed run.
        """
        assert self.logps is not None
        assert self.entropies is not None
        logps = self.logps.float()
        advantages = self.inputs["advantages"].view(len(logps), -1).expand_as(logps)
        old_logps = self.inputs.get("old_per_token_logps", logps)
        ratio = (logps - old_logps).exp()
        is_clipped = torch.where(advantages > 0, ratio > 1 + clip[1], ratio < 1 - clip[0])
        return Tokens(
            advantages=advantages,
            logps=logps,
            old_logps=old_logps,
            entropies=self.entropies.float(),
            mask=self.mask,
            is_clipped=is_clipped & (advantages != 0),
            generator=torch.Generator().manual_seed(zlib.crc32(repr(place).encode())),
            ids=self.inputs["completion_ids"],
            turns=turn_numbers(self.inputs),
            teacher_logps=self.inputs.get(TEACHER_LOGPS),
            rollout={
                key.removeprefix(_ROLLOUT_PREFIX): values[:, None]
                for key, values in self.inputs.items()
                if key.startswith(_ROLLOUT_PREFIX)
            },
        )
