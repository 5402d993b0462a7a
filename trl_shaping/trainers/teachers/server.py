"""A teacher behind `vllm serve`."""

import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import openai
import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from ..._utils.errors import InputError
from ...sampling.checkpoints import ENDED_CHAT, closing_token
from ...sampling.vllm_server import VLLMServer
from ..speedups.flat_row import PaddedBatch
from .local import ScorePass
from .vocabulary import UNKNOWN_TOKEN_LOGPROB, other_vocabulary

# The server holds whole logits for a prompt that it scores.
_REQUESTS_AT_ONCE = 16


class ServerTeacher:
    """`end_ids` are those that end the policy's completions, and `served_name` chooses among several models."""

    model = None
    causal_lm = None

    def __init__(
        self,
        url: str,
        served_name: str | None,
        tokenizer: PreTrainedTokenizerBase,
        end_ids: Sequence[int],
        temperature: float,
    ) -> None:
        if temperature != 1:
            raise InputError(
                f"A vLLM server scores given tokens at temperature 1 only, but the run samples at {temperature}. "
                "Set temperature to 1, or name a model as the teacher."
            )
        self._server = VLLMServer(url)
        names = [card["id"] for card in self._server.cards]
        self._name = names[0] if served_name is None and len(names) == 1 else served_name
        if self._name not in names:
            raise InputError(f"The teacher's server has {', '.join(names)}. Name one of them in teacher_model.")

        self.vocabulary_size = len(tokenizer)
        ids = list(range(len(tokenizer)))
        with self._server.reporting_errors():
            text = self._server.post("detokenize", model=self._name, tokens=ids)["prompt"]
            if text.split() != tokenizer.decode(ids).split():
                raise other_vocabulary("the server decodes the policy's ids to other text")
            self._end_ids = {*end_ids, *self._end_of_turn(tokenizer)}

    def logps(self, batch: PaddedBatch, score: ScorePass) -> Tensor:
        ids = batch.input_ids.cpu()
        mask = batch.attention_mask.bool().cpu()
        is_scored = mask[:, -batch.completion_width :]
        rows = is_scored.any(1).nonzero()[:, 0].tolist()
        sequences = [ids[row][mask[row]].tolist() for row in rows]
        lengths = is_scored.sum(1)[rows].tolist()
        with self._server.reporting_errors(), ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
            values = [value for row in pool.map(self._completion_logps, sequences, lengths) for value in row]
        return torch.zeros(is_scored.shape).masked_scatter(is_scored, torch.tensor(values)).to(batch.input_ids.device)

    def _completion_logps(self, ids: list[int], length: int) -> list[float]:
        logps = self._token_logps(ids, length)
        for back in range(-length, 0):
            # The server scores only the given token, so each other end takes a request.
            if ids[back] in self._end_ids:
                others = [self._token_logps([*ids[:back], end], 1)[0] for end in self._end_ids - {ids[back]}]
                logps[back] = torch.tensor([logps[back], *others]).logsumexp(0).item()
        return logps

    def _token_logps(self, ids: list[int], length: int) -> list[float]:
        """Those of the last `length` tokens."""
        reply = self._server.post("v1/completions", model=self._name, prompt=ids, max_tokens=1, prompt_logprobs=0)
        positions = reply["choices"][0]["prompt_logprobs"][-length:]
        logps = [listed[str(token)]["logprob"] for listed, token in zip(positions, ids[-length:], strict=True)]
        return [UNKNOWN_TOKEN_LOGPROB if value is None or not math.isfinite(value) else value for value in logps]

    def _end_of_turn(self, tokenizer: PreTrainedTokenizerBase) -> list[int]:
        # A base model has no chat template.
        with suppress(openai.BadRequestError):
            chat = self._server.post("tokenize", model=self._name, messages=ENDED_CHAT, add_generation_prompt=False)
            token = closing_token(str(tokenizer.decode(chat["tokens"])), tokenizer)
            return [] if token is None else [token]
        return []
