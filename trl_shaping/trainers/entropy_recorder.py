"""Top-k entropy from the forward passes that `generate` makes anyway."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ..functional import top_k_entropy
from .rollouts import TokenRollout


class EntropyRecorder:
    """Keeps, for each forward pass and row, the last token read and the entropy of the next one."""

    def __init__(self, causal_lm: nn.Module, top_k: int, temperature: float) -> None:
        self._causal_lm = causal_lm
        self._top_k = top_k
        self._temperature = temperature
        self._tokens_read: list[Tensor] = []
        self._entropies: list[Tensor] = []

    @contextmanager
    def attached(self) -> Iterator[None]:
        # On the whole model, because Gemma2, Granite and Cohere change the logits after `lm_head`.
        with self._causal_lm.register_forward_hook(self._record, with_kwargs=True):
            yield

    def uncertainty(self, rollouts: Sequence[TokenRollout]) -> list[float] | None:
        """Each rollout's mean entropy, or None unless pass t is seen to have read the token before token t.

        Beam search, guidance, a chunked prefill and anything that edits the completions fail that check. Passes after
        the last token, which sharded models make to keep in step, do no harm.
        """
        steps = max(len(rollout.completion) for rollout in rollouts)
        passes = self._tokens_read[:steps]
        if len(passes) < steps or any(len(tokens) != len(rollouts) for tokens in passes):
            return None
        tokens_read = torch.stack(passes, dim=1).tolist()
        entropies = torch.stack(self._entropies[:steps], dim=1).tolist()
        means = []
        for rollout, read, entropy in zip(rollouts, tokens_read, entropies, strict=True):
            length = len(rollout.completion)
            if read[:length] != [*rollout.prompt[-1:], *rollout.completion[:-1]]:
                return None
            means.append(sum(entropy[:length]) / length)
        return means

    def _record(self, module: nn.Module, args: Any, kwargs: dict[str, Any], output: Any) -> None:
        input_ids, logits = kwargs.get("input_ids"), getattr(output, "logits", None)
        if input_ids is not None and logits is not None:
            self._tokens_read.append(input_ids[:, -1].clone())
            self._entropies.append(top_k_entropy(logits[:, -1], self._top_k, temperature=self._temperature))
