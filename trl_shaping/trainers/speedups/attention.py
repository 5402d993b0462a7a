"""Attention over a flat row, in which each rollout sees its path: its prompt, and then itself."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from importlib import import_module
from itertools import accumulate
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from ..._utils.devices import sent_to, without_cudnn_attention

# Under a sliding window, a block has at least this many queries.
_SHORTEST_BLOCK = 256
# Another call of the kernel must save at least this many pairs of a query and a key.
_WORTH_A_CALL = 2**15


class TokenPath(NamedTuple):
    """A rollout's places in the flat row. Its prompt's other rollouts follow it, and none of them is longer."""

    prompt: range
    completion: range


class Kernel(NamedTuple):
    """A layer's attention function, with what the layer passes it beside the states and the mask."""

    function: Callable[..., tuple[Tensor, Tensor | None]]
    module: torch.nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, **more: object) -> Tensor:
        return self.function(self.module, query, key, value, mask, *self.args, **self.kwargs | more)[0]


class Route:
    """All indices and masks are made before the first layer, so no layer waits for the host."""

    name: ClassVar[str]
    was_taken = False

    def attend(self, kernel: Kernel, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """From [1, heads, tokens, size] to [1, tokens, heads, size], as a kernel does."""
        raise NotImplementedError

    def __getitem__(self, index: tuple[slice, ...]) -> Self:
        """Gemma 4 cuts its masks to `logits_to_keep`, which in a packed pass keeps every token."""
        if any(part.start or part.stop is not None or part.step for part in index):
            raise NotImplementedError("the model cuts its attention mask")
        return self


class _Ragged(Route):
    """One call for all paths. Flash attention's causal mask lines up a path's last query with its last key."""

    def __init__(self, paths: Sequence[TokenPath], mask_arguments: Mapping[str, Any]) -> None:
        device = mask_arguments["device"]
        pieces = []
        for path in paths:
            if path.prompt and path.prompt.stop == path.completion.start:
                pieces.append(_Piece(np.array(path.prompt), 0))
            pieces.append(_Piece(_places(path), len(path.prompt)))
        lengths = [piece.queries for piece in pieces], [len(piece.places) for piece in pieces]
        self._keys = sent_to(device, np.concatenate([piece.places for piece in pieces]))
        self._ends = sent_to(device, np.array([[0, *accumulate(side)] for side in lengths], dtype=np.int32))
        self._longest = list(map(max, lengths))
        self._window = mask_arguments.get("local_size")


class Flash(_Ragged):
    """For a model that uses flash attention."""

    name = "flash attention"

    def attend(self, kernel: Kernel, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        key = _taken(key, self._keys)[None].transpose(1, 2)
        value = _taken(value, self._keys)[None].transpose(1, 2)
        names = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")
        sizes = dict(zip(names, (*self._ends.to(query.device), *self._longest), strict=True))
        return kernel(query, key, value, None, **sizes)


class Varlen(_Ragged):
    """torch's flash attention in place of sdpa. Where torch lacks the call or one of its options, the check fails."""

    name = "varlen_attn"

    def attend(self, kernel: Kernel, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if kernel.function is not sdpa_attention_forward or kernel.args:
            raise NotImplementedError("the kernel is not transformers' sdpa")
        if kernel.kwargs.get("dropout") or kernel.kwargs.get("position_bias") is not None:
            raise NotImplementedError("the model's attention has dropout or a bias")
        device = query.device
        dtype = torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else query.dtype
        attended: Tensor = import_module("torch.nn.attention.varlen").varlen_attn(
            # Autocast does not know this call, so we cast the states ourselves.
            query.squeeze(0).transpose(0, 1).to(dtype),
            _taken(key.to(dtype), self._keys),
            _taken(value.to(dtype), self._keys),
            *self._ends.to(device),
            *self._longest,
            scale=kernel.kwargs.get("scaling"),
            # transformers' window counts the query too, and torch's does not.
            window_size=(self._window - 1 if self._window else -1, 0),
            **({"enable_gqa": True} if query.size(1) != key.size(1) else {}),
        )
        return attended[None]


class Rectangles(Route):
    """For sdpa and eager attention: at most eight calls, each on pieces of a similar size."""

    name = "rectangles"

    def __init__(self, paths: Sequence[TokenPath], make_mask: Callable[..., Any], arguments: dict[str, Any]) -> None:
        device = arguments["device"]
        pieces = list(_pieces(paths, arguments.get("local_size")))
        pieces.sort(key=lambda piece: -len(piece.places))
        batches = []
        for has_context in (False, True):
            alike = [piece for piece in pieces if bool(piece.context) == has_context]
            if alike:
                batches += _of_similar_size(alike)
        queries = []
        keys = []
        self._masks = []
        outputs = np.empty(paths[-1].completion.stop, dtype=np.int64)
        done = 0
        for batch in batches:
            context = max(piece.context for piece in batch)
            count = max(piece.queries for piece in batch)
            places = np.zeros((len(batch), context + count), dtype=np.int64)
            for row, piece in enumerate(batch):
                places[row, context - piece.context : context + piece.queries] = piece.places
                outputs[piece.places[piece.context :]] = done + np.arange(piece.queries)
                done += count
            queries.append(places[:, context:])
            keys.append(places)
            # Only keys on the left are masked, so every query sees itself. No real query sees the padding after it.
            left = np.array([[context - piece.context] for piece in batch])
            is_token = sent_to(device, np.arange(context + count) >= left) if left.any() else None
            sizes = {"batch_size": len(batch) if left.any() else 1, "q_length": count, "kv_length": context + count}
            self._masks.append(make_mask(**arguments | sizes | {"q_offset": context, "attention_mask": is_token}))
        self._queries = _Blocks(queries, device)
        self._keys = _Blocks(keys, device)
        self._outputs = sent_to(device, outputs)

    def attend(self, kernel: Kernel, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        masks = (mask if mask is None else mask.to(query.device) for mask in self._masks)
        # cuDNN is turned off here, so that it is also off when checkpointing runs the layer again.
        with without_cudnn_attention():
            blocks = zip(self._queries.of(query), self._keys.of(key), self._keys.of(value), masks, strict=True)
            results = [kernel(*block) for block in blocks]
        joined = torch.cat([result.flatten(0, 1) for result in results])
        return joined.index_select(0, self._outputs.to(joined.device))[None]


class _Blocks:
    def __init__(self, places: Sequence[np.ndarray], device: torch.device) -> None:
        self._shapes = [block.shape for block in places]
        self._places = sent_to(device, np.concatenate(places, axis=None))

    def of(self, states: Tensor) -> list[Tensor]:
        """[rows, heads, tokens, size] for each rectangle, from one gather."""
        parts = _taken(states, self._places).split([rows * width for rows, width in self._shapes])
        return [part.unflatten(0, shape).transpose(1, 2) for part, shape in zip(parts, self._shapes, strict=True)]


class _Piece(NamedTuple):
    """A stretch of a path. All its `places` are keys, and those after the first `context` are queries too."""

    places: np.ndarray
    context: int

    @property
    def queries(self) -> int:
        return len(self.places) - self.context


def _pieces(paths: Sequence[TokenPath], window: int | None) -> Iterator[_Piece]:
    """A whole path needs no mask, so a short prompt is attended over again. A mask never grows with a long rollout."""
    for path in paths:
        places = _places(path)
        is_first = path.prompt.stop == path.completion.start
        first_query = 0 if is_first or len(path.completion) >= len(path.prompt) else len(path.prompt)
        block = max(window, _SHORTEST_BLOCK) if window else len(places)
        for start in range(first_query, len(places), block):
            context = min(start, window - 1) if window else start
            yield _Piece(places[start - context : start + block], context)


def _of_similar_size(pieces: list[_Piece], splits: int = 2) -> list[list[_Piece]]:
    """Cuts the sorted pieces where that saves the most padding, and then cuts each half again."""

    def padded_pairs(run: list[_Piece]) -> np.ndarray:
        """For each prefix of the run, the pairs of a query and a key in its rectangle."""
        queries, context = np.maximum.accumulate([(piece.queries, piece.context) for piece in run]).T
        return np.arange(1, len(run) + 1) * queries * (context + queries)

    before = padded_pairs(pieces)
    after = padded_pairs(pieces[::-1])[::-1]
    savings = before[-1] - before[:-1] - after[1:]
    if not splits or savings.max(initial=0) < _WORTH_A_CALL:
        return [pieces]
    cut = savings.argmax() + 1
    return _of_similar_size(pieces[:cut], splits - 1) + _of_similar_size(pieces[cut:], splits - 1)


def _places(path: TokenPath) -> np.ndarray:
    return np.concatenate([np.arange(part.start, part.stop) for part in path])


def _taken(states: Tensor, places: Tensor) -> Tensor:
    """[places, heads, size] from [1, heads, tokens, size]."""
    return states.squeeze(0).transpose(0, 1).index_select(0, places.to(states.device))
