"""What the reward model reads. Training and scoring both build it here."""

import logging
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedTokenizerBase

from .._utils.templates import check_template, fill
from ..answers.tags import reasoning_of
from ..answers.transcript import Text
from ..tasks.prompts import question_of

logger = logging.getLogger(__name__)

# The heads read the last token, so a fixed ending gives them the same one for every trace.
DEFAULT_INPUT_TEMPLATE = "Question:\n{question}\n\nReasoning:\n{reasoning}\n\nScore:"


def check_input_template(template: str) -> None:
    check_template("input_template", template, required=("reasoning",), optional=("question",))


class InputEncoder:
    """From a prompt or a bare question, and a completion or a bare trace, to token ids."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, template: str, max_length: int | None) -> None:
        self._tokenizer = tokenizer
        self._template = template
        self._max_length = max_length
        self._has_warned = False

    def __call__(self, questions: Sequence[Text], traces: Sequence[str]) -> list[list[int]]:
        texts = [
            fill(self._template, question=question_of(question), reasoning=reasoning_of(trace))
            for question, trace in zip(questions, traces, strict=True)
        ]
        # A tokenizer refuses an empty list.
        if not texts:
            return []
        return list(map(self._fit, self._tokenizer(texts, verbose=False)["input_ids"]))

    def _fit(self, ids: list[int]) -> list[int]:
        """Cutting the middle keeps the start of the question, the conclusion and the token that the heads read."""
        if self._max_length is None or len(ids) <= self._max_length:
            return ids
        if not self._has_warned:
            self._has_warned = True
            logger.warning(
                "A reward model input has %d tokens. Inputs over %d lose their middle.", len(ids), self._max_length
            )
        head = self._max_length // 2
        return ids[:head] + ids[head - self._max_length :]


def padded_batch(rows: Sequence[Sequence[int]], pad_token_id: int) -> dict[str, Tensor]:
    """Pads on the right, whatever the tokenizer prefers, because padding on the left would shift the positions."""
    ids = [torch.tensor(row) for row in rows]
    return {
        "input_ids": pad_sequence(ids, batch_first=True, padding_value=pad_token_id),
        "attention_mask": pad_sequence([torch.ones_like(row) for row in ids], batch_first=True),
    }
