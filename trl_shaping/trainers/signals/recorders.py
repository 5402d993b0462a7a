"""Signals from the forward passes that `generate` makes anyway. No hook waits for the device."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from statistics import fmean
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.utils import ModelOutput

from ...functional import top_k_entropy
from ...rollouts.tokens import TokenRollout


class _Recorder:
    """Keeps, for each forward pass and row, the last token read."""

    def __init__(self, causal_lm: PreTrainedModel) -> None:
        self._causal_lm = causal_lm
        self._tokens_read: list[Tensor] = []

    @contextmanager
    def attached(self) -> Iterator[None]:
        # The hook is on the whole model, because Gemma2, Granite and Cohere change the logits after `lm_head`.
        with self._causal_lm.register_forward_hook(self._after_pass, with_kwargs=True):
            yield

    def _after_pass(
        self, module: nn.Module, args: tuple[Tensor, ...], kwargs: dict[str, Any], output: ModelOutput
    ) -> None:
        input_ids = kwargs.get("input_ids")
        logits = getattr(output, "logits", None)
        if input_ids is not None and logits is not None:
            self._tokens_read.append(input_ids[:, -1].clone())
            self._record(logits[:, -1])

    def _record(self, logits: Tensor) -> None:
        raise NotImplementedError

    def _saw(self, rollouts: Sequence[TokenRollout]) -> bool:
        """Whether pass t read the token before token t.

        Beam search, guidance, a chunked prefill and anything that edits the completions fail that check. Passes after
        the last token, which sharded models make to keep in step, do no harm.
        """
        steps = max(len(rollout.completion) for rollout in rollouts)
        passes = self._tokens_read[:steps]
        if len(passes) < steps or any(len(tokens) != len(rollouts) for tokens in passes):
            return False
        for rollout, read in zip(rollouts, torch.stack(passes, dim=1).tolist(), strict=True):
            if read[: len(rollout.completion)] != [*rollout.prompt[-1:], *rollout.completion[:-1]]:
                return False
        return True


class EntropyRecorder(_Recorder):
    def __init__(self, causal_lm: PreTrainedModel, top_k: int, temperature: float) -> None:
        super().__init__(causal_lm)
        self._top_k = top_k
        self._temperature = temperature
        self._likeliest: list[Tensor] = []

    def uncertainty(self, rollouts: Sequence[TokenRollout]) -> list[float] | None:
        """Each rollout's mean entropy, or None if the passes were not those of its tokens."""
        if not self._saw(rollouts):
            return None
        likeliest = torch.stack(self._likeliest, dim=1)
        return _means(top_k_entropy(likeliest, self._top_k, temperature=self._temperature), rollouts)

    def _record(self, logits: Tensor) -> None:
        self._likeliest.append(logits.topk(min(self._top_k, logits.size(-1)), sorted=False).values)


class FullEntropyRecorder(_Recorder):
    def __init__(self, causal_lm: PreTrainedModel, temperature: float) -> None:
        super().__init__(causal_lm)
        self._temperature = temperature
        self._entropies: list[Tensor] = []

    def entropies(self, rollouts: Sequence[TokenRollout]) -> list[float] | None:
        """Each rollout's mean entropy over the whole vocabulary, or None if the passes were not those of its tokens."""
        return _means(torch.stack(self._entropies, dim=1), rollouts) if self._saw(rollouts) else None

    def _record(self, logits: Tensor) -> None:
        logprobs = (logits.float() / self._temperature).log_softmax(-1)
        self._entropies.append(-logprobs.exp().mul_(logprobs).nansum(-1))


class LogprobRecorder(_Recorder):
    """A pass learns from its input which token the pass before it led to, so one distribution is kept at a time."""

    def __init__(self, causal_lm: PreTrainedModel, temperature: float) -> None:
        super().__init__(causal_lm)
        self._temperature = temperature
        self._latest: Tensor | None = None
        self._sampled: list[Tensor] = []

    def logprobs(self, rollouts: Sequence[TokenRollout]) -> list[float] | None:
        """Each rollout's mean token log-prob, or None if the passes were not those of its tokens."""
        if self._latest is None or not self._saw(rollouts) or len(self._sampled) != len(self._tokens_read) - 1:
            return None
        last_tokens = torch.tensor([rollout.completion[-1] for rollout in rollouts], device=self._latest.device)
        return _means(torch.cat([*self._sampled, self._latest.gather(1, last_tokens[:, None])], dim=1), rollouts)

    def _record(self, logits: Tensor) -> None:
        if self._latest is not None and len(self._latest) == len(logits):
            self._sampled.append(self._latest.gather(1, self._tokens_read[-1][:, None].to(logits.device)))
        self._latest = (logits.float() / self._temperature).log_softmax(-1)


class StateRecorder(_Recorder):
    """Sums the last hidden states of each row until it has read an end token, so memory does not grow with length."""

    def __init__(self, causal_lm: PreTrainedModel, end_ids: Tensor) -> None:
        super().__init__(causal_lm)
        self._end_ids = end_ids
        self._state: Tensor | None = None
        # For each row, this has the sum of its states, its number of tokens, and whether it is still going.
        self._totals: tuple[Tensor, Tensor, Tensor] | None = None
        self._is_lost = False

    @contextmanager
    def attached(self) -> Iterator[None]:
        head = self._causal_lm.get_output_embeddings()
        # This hook must come first, since a later one takes the finished rows out.
        with super().attached(), head.register_forward_pre_hook(self._before_head, prepend=True):
            yield

    def embeddings(self, rollouts: Sequence[TokenRollout]) -> Tensor | None:
        """[rollouts, hidden], or None if the passes were not those of their tokens."""
        if self._is_lost or self._totals is None or not self._saw(rollouts):
            return None
        sums, counts, _ = self._totals
        is_whole = counts[:, 0].tolist() == [len(rollout.completion) for rollout in rollouts]
        return (sums / counts).cpu() if is_whole else None

    def _before_head(self, module: nn.Module, args: tuple[Tensor, ...]) -> None:
        self._state = args[0][:, -1]

    def _record(self, logits: Tensor) -> None:
        state = self._state
        self._state = None
        if state is None or (self._totals is not None and len(state) != len(self._totals[0])):
            self._is_lost = True
        elif self._totals is None:
            going = torch.ones(len(state), 1, dtype=torch.bool, device=state.device)
            self._totals = state.to(torch.float32, copy=True), going.long(), going
        else:
            sums, counts, going = self._totals
            going &= (self._tokens_read[-1][:, None] != self._end_ids).all(1, keepdim=True).to(going.device)
            sums += state.where(going, 0)
            counts += going


def _means(per_pass: Tensor, rollouts: Sequence[TokenRollout]) -> list[float]:
    return [fmean(row[: len(rollout.completion)]) for row, rollout in zip(per_pass.tolist(), rollouts, strict=True)]
