"""Texts to vectors."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ._utils.devices import without_cudnn_attention
from ._utils.errors import InputError
from ._utils.loading import apart_from_training, as_device, as_dtype

if TYPE_CHECKING:
    from sentence_transformers import SentenceTransformer

__all__ = ["SentenceEmbedder"]

DEFAULT_EMBEDDING_MODEL = "Qwen/Qwen3-Embedding-0.6B"
# With this in place of a model's name, the trainer embeds with the model that it trains.
POLICY = "policy"

# An embedder returns a tensor or an array shaped [texts, dim].
Embedder = Callable[[list[str]], Any]


class SentenceEmbedder:
    """Embeds a list of texts with a sentence-transformers model, reading every text whole and each distinct one once.

    A text that is longer than the model's window is split into near-equal windows. Their vectors are averaged by token
    count and scaled back to their own length, so that a long text weighs as much in a group as a short one.

    Args:
        model: The model's name or folder, or a loaded model.
        device: Where a model that is given by name runs.
        dtype: The dtype of a model that is given by name. "auto" keeps the saved one.
        batch_size: How many windows go through the model at once.
    """

    def __init__(
        self,
        model: "str | SentenceTransformer",
        *,
        device: str | torch.device | None = None,
        dtype: str | torch.dtype = "auto",
        batch_size: int = 16,
    ) -> None:
        self.model = _load(model, as_device(device), as_dtype(dtype)) if isinstance(model, str) else model
        self.batch_size = batch_size

    def __call__(self, texts: Sequence[str]) -> Tensor:
        """The vectors, shaped [texts, dim], in float32 on the CPU."""
        if not texts:
            return torch.empty(0, 0)
        windows = {text: self._windows(text) for text in dict.fromkeys(texts)}
        flat = []
        for parts in windows.values():
            flat += [window for window, _ in parts]
        with without_cudnn_attention():
            vectors = self.model.encode(
                flat, batch_size=self.batch_size, convert_to_tensor=True, show_progress_bar=False
            )
        per_text = vectors.float().cpu().split([len(parts) for parts in windows.values()])
        pooled = {}
        for (text, parts), rows in zip(windows.items(), per_text, strict=True):
            pooled[text] = _average(rows, [tokens for _, tokens in parts])
        return torch.stack([pooled[text] for text in texts])

    def _windows(self, text: str) -> list[tuple[str, int]]:
        """Pieces of the text that each fit the model, with their token counts."""
        limit = self.model.max_seq_length
        # A model of static embeddings has no window.
        if limit is None or math.isinf(limit):
            return [(text, 1)]
        tokenizer = self.model.tokenizer
        prefix = self.model.prompts.get(self.model.default_prompt_name) or ""
        room = limit - len(tokenizer(prefix)["input_ids"])
        spans = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)["offset_mapping"]
        count = math.ceil(len(spans) / room)
        if count <= 1 or len(text) == 1:
            return [(text, max(len(spans), 1))]
        starts = {_word_start(spans, i * len(spans) // count) for i in range(1, count)}
        cuts = sorted(starts - {0, len(text)}) or [len(text) // 2]
        # A piece can come out longer on its own than in context, so each one is measured again.
        windows = []
        for start, end in pairwise([0, *cuts, len(text)]):
            windows += self._windows(text[start:end])
        return windows


def as_embedder(
    model: "str | Embedder", device: str | torch.device | None, dtype: str | torch.dtype = "auto"
) -> Embedder:
    """An embedder from a model's name, a `SentenceTransformer`, or a function that already is one."""
    if isinstance(model, str) or hasattr(model, "max_seq_length"):
        return SentenceEmbedder(model, device=device, dtype=dtype)
    return partial(_once_each, model)


def _once_each(embed: Embedder, texts: list[str]) -> Tensor:
    places = {text: i for i, text in enumerate(dict.fromkeys(texts))}
    vectors = torch.as_tensor(embed(list(places)))
    if vectors.dim() != 2 or len(vectors) != len(places):
        raise ValueError(f"The embedder must return [{len(places)}, dim], but returned {list(vectors.shape)}.")
    return vectors[[places[text] for text in texts]]


def _load(name: str, device: torch.device | None, dtype: str | torch.dtype) -> "SentenceTransformer":
    from sentence_transformers import SentenceTransformer

    try:
        with apart_from_training():
            model = SentenceTransformer(name, device=None if device is None else str(device))
    except OSError as error:
        raise InputError(f"Cannot load the embedding model '{name}': {error}") from error
    return model if dtype == "auto" else model.to(dtype)


def _word_start(spans: list[tuple[int, int]], token: int) -> int:
    """Where a token starts in the text, or where its word does if that is near."""
    for earlier in range(token, max(token - 8, 0), -1):
        if spans[earlier][0] > spans[earlier - 1][1]:
            return spans[earlier][0]
    return spans[token][0]


def _average(vectors: Tensor, token_counts: list[int]) -> Tensor:
    if len(vectors) == 1:
        return vectors[0]
    weights = torch.tensor(token_counts) / sum(token_counts)
    return torch.nn.functional.normalize(weights @ vectors, dim=0) * (weights @ vectors.norm(dim=1))
