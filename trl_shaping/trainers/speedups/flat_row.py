"""A padded batch as one row, with no padding and each prompt once."""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..._utils.devices import fetched, sent_to
from .attention import TokenPath

_IGNORED = -100

# A pass gives the log-probs, and the entropies if they were asked for.
Scores = tuple[Tensor, Tensor | None]
# TRL's own pass also gives the auxiliary loss of a mixture of experts.
TRLScores = tuple[Tensor, Tensor | None, Tensor | None]
TRLForward = Callable[..., TRLScores]


class PaddedBatch(NamedTuple):
    """What TRL's log-prob pass takes: prompts that are padded on the left, and completions on the right.

    Attributes:
        prompt_widths: For rollouts that have moved, the width of the prompts in the batch that they came from.
    """

    input_ids: Tensor
    attention_mask: Tensor
    completion_width: int
    sampling_mask: Tensor | None = None
    prompt_widths: Tensor | None = None

    def rows(self, index: Tensor | slice) -> "PaddedBatch":
        parts: list[Any] = [part[index] if isinstance(part, Tensor) else part for part in self]
        return PaddedBatch(*parts)

    def on_host(self) -> "PaddedBatch":
        """A copy that takes one wait for the device. The sampling mask stays where it is."""
        parts = [self.input_ids, self.attention_mask]
        if self.prompt_widths is not None:
            parts.append(self.prompt_widths)
        ids, mask, *widths = fetched(parts)
        return PaddedBatch(ids, mask, self.completion_width, self.sampling_mask, *widths)

    def through(self, trl_forward: TRLForward, compute_entropy: bool = False) -> Scores:
        """TRL's log-probs and entropies, from one pass."""
        result = trl_forward(
            self.input_ids, self.attention_mask, self.completion_width, None, compute_entropy, **self.support
        )
        return result[0], result[1]

    @property
    def support(self) -> dict[str, Tensor]:
        """The sampling mask as a keyword. TRL takes it only from 1.20 on."""
        return {} if self.sampling_mask is None else {"sampling_mask": self.sampling_mask}

    @property
    def position_shifts(self) -> np.ndarray:
        """For each rollout, what to add to a token's column to get its position."""
        if self.prompt_widths is None:
            return np.zeros(len(self.input_ids), dtype=np.int64)
        return self.prompt_widths.numpy() - (self.input_ids.size(1) - self.completion_width)


def has_trl_layout(prompt_mask: Tensor, completion_mask: Tensor) -> bool:
    """Whether each rollout is one unbroken run of tokens that starts with a prompt."""
    has_holes = (prompt_mask.diff() < 0).any() | (completion_mask.diff() > 0).any()
    return bool(prompt_mask.size(1) and prompt_mask[:, -1].all() & ~has_holes)


def is_worth_packing(batch: PaddedBatch) -> bool:
    """Whether it has something to score, and padding, a repeated prompt or positions that TRL's pass would lose."""
    ids = batch.input_ids
    mask = batch.attention_mask.long()
    width = batch.completion_width
    if not (has_trl_layout(mask[:, :-width], mask[:, -width:]) and mask[:, -width:].any()):
        return False
    return bool(not mask.all() or batch.position_shifts.any() or len(ids[:, :-width].unique(dim=0)) < len(ids))


class FlatRow:
    """Each prompt without its last token, followed for each of its rollouts by that token and the completion.

    A completion's last token predicts nothing, and is left out. A token keeps the position that TRL gave it.
    `batch` is on the host, and the row is made for `device`.
    """

    def __init__(self, batch: PaddedBatch, multiple: int, device: torch.device | str = "cpu") -> None:
        input_ids, attention_mask, completion_width, self._sampling_mask, _ = batch
        shifts = batch.position_shifts
        ids = input_ids.numpy()
        mask = attention_mask.numpy()
        width = input_ids.size(1)
        # This column predicts the first token of the completion.
        first = width - completion_width - 1
        starts = first - mask[:, :first].sum(1)
        lengths = mask[:, first + 1 :].sum(1)
        by_prompt = defaultdict(list)
        for row in sorted(np.flatnonzero(lengths).tolist(), key=lambda row: -lengths[row]):
            by_prompt[ids[row, starts[row] : first].tobytes(), shifts[row]].append(row)

        self.paths: list[TokenPath] = []
        origins = []
        size = 0

        def append(row: int, start: int, stop: int) -> range:
            nonlocal size
            origins.append(row * width + np.arange(start, stop))
            size += stop - start
            return range(size - (stop - start), size)

        for rows in by_prompt.values():
            prompt = append(rows[0], starts[rows[0]], first)
            self.paths += [TokenPath(prompt, append(row, first, first + lengths[row])) for row in rows]
        padding = -size % multiple
        if padding:
            self.paths.append(TokenPath(range(0), range(size, size + padding)))
        # Each token of the flat row is known by its index in the flattened padded batch.
        origin = np.pad(np.concatenate(origins), (0, padding))
        scored = np.flatnonzero(origin[:size] % width >= first)
        labels = np.full_like(origin, _IGNORED)
        labels[scored] = ids.flat[origin[scored] + 1]

        on_device = partial(sent_to, device)
        positions = origin % width + shifts[origin // width]
        positions[size:] = 0
        inputs = {"input_ids": ids.flat[origin], "position_ids": positions, "shift_labels": labels}
        self._inputs = {name: on_device(values)[None] for name, values in inputs.items()}
        self._scored = on_device(scored)
        self._shape = (len(ids), completion_width)
        self._places = on_device(origin[scored] // width), on_device(origin[scored] % width - first)

    def model_inputs(self) -> dict[str, Any]:
        """The inputs for TRL's fused head. With no mask, transformers would cut the row wherever positions restart."""
        ids = self._inputs["input_ids"]
        inputs: dict[str, Any] = {**self._inputs, "attention_mask": torch.ones_like(ids), "fused_lm_head": True}
        sampling_mask = self._sampling_mask
        if sampling_mask is not None:
            inputs["support_ids"] = sampling_mask.new_full((*ids.shape, sampling_mask.size(-1)), -1)
            inputs["support_ids"][0, self._scored] = sampling_mask[self._places]
        return inputs

    def unpacked(self, values: Tensor) -> Tensor:
        """The row's values in TRL's shape, [rollouts, completion_width], with 0 for padding."""
        values = values[0].to(self._scored.device)
        return values.new_zeros(self._shape).index_put(self._places, values[self._scored])
