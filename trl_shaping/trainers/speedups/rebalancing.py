"""Moving an optimiser step's rollouts between its micro-batches and ranks, which TRL's losses do not notice.

The ranks plan from lengths and prompt hashes, and then send each rollout, without padding, to the one that needs it.
"""

import zlib
from collections.abc import Sequence
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor
from trl.trainer.utils import pad

from ..._utils.devices import fetched
from ..._utils.ranks import all_to_all, gather_numbers, rank, world_size
from ..loss_inputs import LOSS_SCALE, PROMPT_WIDTH, filler, prompt_widths
from .balancing import Costs, balanced
from .flat_row import has_trl_layout
from .loss_metrics import ROLLOUT_ENTROPY
from .skipping import live_rows

MicroBatch = dict[str, Tensor]

# A micro-batch with any other key, such as images or one that a subclass added, keeps the rollouts that TRL gave it.
_KNOWN_KEYS = {
    "prompt_ids",
    "prompt_mask",
    "completion_ids",
    "completion_mask",
    "tool_mask",
    "sampling_mask",
    "advantages",
    "old_per_token_logps",
    "ref_per_token_logps",
    "sampling_per_token_logps",
    "importance_sampling_ratio",
    "num_items_in_batch",
    LOSS_SCALE,
    PROMPT_WIDTH,
}
_MAY_BE_ONE_COLUMN = ("advantages", "importance_sampling_ratio")
_SUMMARY_COLUMNS = 6


def rebalanced(
    micro_batches: Sequence[MicroBatch], *, size: int, is_exact: bool, skips: bool, pad_token_id: int, multiple: int
) -> list[MicroBatch] | None:
    """The micro-batches of one optimiser step, or None if they stay as they are. Every rank must call this.

    A micro-batch keeps its `size` rows, so its packed row is never longer than TRL's largest padded batch.
    """
    if world_size() * len(micro_batches) == 1:
        return None
    batches = [{key: value for key, value in batch.items() if key != ROLLOUT_ENTROPY} for batch in micro_batches]
    own = _summary(batches, size, skips) if is_exact else None
    if own is None:
        own = np.full((size * len(batches), _SUMMARY_COLUMNS), -1)
    summaries = gather_numbers(own, batches[0]["advantages"].device)
    layouts = summaries[:, 0, 0]
    if (layouts < 0).any():
        return None
    place = rank()
    # A sampling mask has hundreds of ids for each token, too many to send.
    if len(set(layouts)) > 1 or "sampling_mask" in batches[0]:
        summaries = own[None]
        place = 0
    if len(summaries) * len(batches) == 1:
        return None

    _, hashes, widths, prompt_lengths, lengths, is_live = np.concatenate(summaries).T
    plan = balanced(Costs(hashes, prompt_lengths, lengths * is_live), len(summaries), size)
    result: list[MicroBatch] = [{} for _ in batches]
    # The keys move one at a time, so that few copies exist at once.
    for key in (PROMPT_WIDTH, *sorted(batches[0].keys() - {PROMPT_WIDTH})):
        parts = [prompt_widths(batch) if key == PROMPT_WIDTH else batch[key] for batch in batches]
        if parts[0].dim() == 0:
            for batch, part in zip(result, parts, strict=True):
                batch[key] = part
            continue
        is_prompt = key.startswith("prompt_")
        is_per_token = _is_per_token(key, parts)
        if is_prompt:
            sizes = prompt_lengths
        elif is_per_token:
            sizes = lengths
        else:
            sizes = np.ones_like(lengths)
        rows: list[Tensor] = []
        for part in parts:
            rows += part.unbind() if part.dim() > 1 else part[:, None].unbind()
        local_sizes = sizes.reshape(len(summaries), -1)[place]
        rows = [row[-used:] if is_prompt else row[:used] for row, used in zip(rows, local_sizes, strict=True)]
        received = _exchanged(rows, sizes, plan, place)
        for batch, numbers in zip(result, plan[:, place].tolist(), strict=True):
            chosen = [received[number] for number in numbers]
            if is_prompt:
                batch[key] = pad(chosen, filler(key, pad_token_id), "left", int(widths[numbers].max()))
            elif is_per_token:
                # The spare row gives one column to a micro-batch whose rollouts are all masked.
                spare = chosen[0].new_zeros(1, *chosen[0].shape[1:])
                batch[key] = pad([*chosen, spare], filler(key, pad_token_id), "right", multiple)[:-1]
            else:
                batch[key] = torch.cat(chosen).view_as(parts[0])
    return result


def _is_per_token(key: str, parts: Sequence[Tensor]) -> bool:
    return parts[0].dim() > 1 and not (key in _MAY_BE_ONE_COLUMN and all(part.size(1) == 1 for part in parts))


def _summary(batches: Sequence[MicroBatch], size: int, skips: bool) -> np.ndarray | None:
    """What a rank tells the others, or None if its rollouts cannot move.

    A rollout's row has a hash of the batch's keys, types and scalars, then its prompt's hash, padded width and length,
    its completion's length, and 1 if it is live.
    """
    parts = []
    for batch in batches:
        is_known = batch.keys() == batches[0].keys() <= _KNOWN_KEYS
        if not is_known or len(batch["advantages"]) != size:
            return None
        is_live = live_rows(batch) if skips else batch["completion_mask"][:, 0]
        parts += [batch["prompt_ids"], batch["prompt_mask"], batch["completion_mask"], prompt_widths(batch), is_live]
    scalars = {key: value for key, value in batches[0].items() if value.dim() == 0}
    # The bits of a float64 fit among the whole numbers, so all of this takes one wait for the device.
    on_host = iter(fetched([*(value.double().view(torch.long) for value in scalars.values()), *parts]))
    layout: dict[str, Any] = {key: (value.dtype, next(on_host).item()) for key, value in scalars.items()}
    for key in batches[0].keys() - scalars.keys():
        values = [batch[key] for batch in batches]
        layout[key] = (values[0].dtype, values[0].dim(), _is_per_token(key, values))
    layout_hash = zlib.crc32(repr(sorted(layout.items())).encode())

    rows = []
    for _ in batches:
        prompts, prompt_mask, mask, widths, is_live = islice(on_host, 5)
        if not has_trl_layout(prompt_mask, mask):
            return None
        numbers = torch.stack([widths, prompt_mask.sum(1), mask.sum(1), is_live], 1).tolist()
        for ids, (width, length, *rest) in zip(prompts.numpy(), numbers, strict=True):
            # The hash includes the width, since a prompt can be shared only at the same positions.
            rows.append([layout_hash, zlib.crc32(ids[-length:].tobytes(), width), width, length, *rest])
    return np.array(rows)


def _exchanged(rows: list[Tensor], sizes: np.ndarray, plan: np.ndarray, place: int) -> dict[int, Tensor]:
    """From this rank's rows to those that the plan gives it, by their numbers. `sizes` covers all ranks' rows."""
    ranks = plan.shape[1]
    share = len(rows)
    if ranks == 1:
        return dict(enumerate(rows))
    targets = np.empty(len(sizes), dtype=np.int64)
    targets[plan] = np.arange(ranks)[:, None]
    local = slice(place * share, (place + 1) * share)
    arriving = np.flatnonzero(targets == place)
    received = all_to_all(
        torch.cat([rows[row] for row in targets[local].argsort(kind="stable")]),
        sent=np.bincount(targets[local], sizes[local], ranks).astype(int).tolist(),
        received=np.bincount(arriving // share, sizes[arriving], ranks).astype(int).tolist(),
    )
    return dict(zip(arriving.tolist(), received.split(sizes[arriving].tolist()), strict=True))
