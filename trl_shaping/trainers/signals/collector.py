"""The signals that take a model: token entropy, log-probs and embeddings."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import compress
from statistics import fmean
from typing import Any

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ..._utils.ranks import gather
from ...embeddings import Embedder
from ...rollouts.record import Rollouts
from ...rollouts.tokens import TokenRollout, without_padding
from .policy_pass import PolicyPass
from .recorders import EntropyRecorder, FullEntropyRecorder, LogprobRecorder, StateRecorder
from .vllm_entropy import VLLMEntropy


@dataclass(frozen=True, kw_only=True)
class Generation:
    """How TRL generates a batch.

    Attributes:
        obstacle: Why hooks on it would not see each rollout's tokens, if so.
        is_plain_vllm: vLLM samples from the policy's own distribution, with nothing cut off or penalised.
    """

    temperature: float
    generation_kwargs: Mapping[str, Any]
    end_ids: list[int]
    uses_vllm: bool
    is_plain_vllm: bool
    obstacle: str | None


@dataclass(frozen=True, kw_only=True)
class SignalCollector:
    """Reads the signals during generation where it can, and otherwise in one more pass of the policy.

    Attributes:
        top_k: The k of the top-k entropy, or None if nothing needs the entropy.
        embedder: None if the embeddings are the policy's own, or are not needed.
    """

    causal_lm: PreTrainedModel
    tokenizer: PreTrainedTokenizerBase
    device: torch.device
    top_k: int | None
    embedder: Embedder | None
    vllm_entropy: VLLMEntropy | None
    warn: Callable[[str], None]

    def during(self, generate: Callable[[], Any], batch: Rollouts, generation: Generation) -> Any:
        """Returns the result of TRL's `generate`, and fills in the batch's rollouts and the signals that were seen."""
        entropy: EntropyRecorder | VLLMEntropy | None = None
        states = None
        can_see = not self._obstacle(generation)
        if can_see and self.top_k and "uncertainty" in batch.needs:
            entropy = self.vllm_entropy or EntropyRecorder(self.causal_lm, self.top_k, generation.temperature)
        if can_see and "embeddings" in batch.needs and self.embedder is None and not generation.uses_vllm:
            states = StateRecorder(self.causal_lm, torch.tensor(generation.end_ids, device=self.device))
        wants_logprobs = "logprobs" in batch.needs or batch.logs_signals
        logprobs = None
        if wants_logprobs and not (generation.obstacle or generation.uses_vllm):
            logprobs = LogprobRecorder(self.causal_lm, generation.temperature)
        full = None
        if batch.entropy_temperature and not (generation.obstacle or generation.uses_vllm):
            full = FullEntropyRecorder(self.causal_lm, batch.entropy_temperature)
        with ExitStack() as hooks:
            for recorder in filter(None, (entropy, states, logprobs, full)):
                hooks.enter_context(recorder.attached())
            result = generate()

        prompt_ids, completion_ids, tool_masks = result[:3]
        rollouts = []
        for row in zip(prompt_ids, completion_ids, tool_masks or [None] * len(prompt_ids), strict=True):
            rollouts.append(without_padding(TokenRollout.of(*row), self.tokenizer, generation.generation_kwargs))
        batch.tokens = rollouts
        batch.uncertainty = entropy.uncertainty(rollouts) if entropy else None
        batch.embeddings = states.embeddings(rollouts) if states else None
        if wants_logprobs:
            batch.logprobs = logprobs.logprobs(rollouts) if logprobs else _mean_logprobs(rollouts, result[4])
        if full:
            batch.entropies = full.entropies(rollouts)
        elif batch.entropy_temperature and generation.is_plain_vllm:
            # The mean of -log p over the sampled tokens estimates the entropy.
            means = _mean_logprobs(rollouts, result[4])
            batch.entropies = None if means is None else [-mean for mean in means]
        return result

    def complete(self, batch: Rollouts, generation: Generation, policy: PolicyPass) -> None:
        """`policy` makes up for the signals that generation did not give. Every rank must call this."""
        if "logprobs" in batch.needs:
            batch.logprobs = self._logprobs(batch, generation, policy)
        batch.uncertainty = self._uncertainty(batch, generation, policy)

    def _uncertainty(self, batch: Rollouts, generation: Generation, policy: PolicyPass) -> list[float] | None:
        if "uncertainty" not in batch.needs or self.top_k is None:
            return None
        missing = batch.tokens if batch.uncertainty is None else []
        if missing:
            reason = self._obstacle(generation) or "generation did not give it for each token"
            self.warn(f"Token entropy takes one more pass, because {reason}.")
        # This is called even if nothing is missing here, because another rank may need the pass.
        computed = policy.uncertainty(missing, self.top_k, generation.temperature)
        return batch.uncertainty or computed

    def _logprobs(self, batch: Rollouts, generation: Generation, policy: PolicyPass) -> list[float]:
        # A sharded model's pass needs all ranks.
        if any(gather([batch.logprobs is None])):
            self.warn(f"Log-probs take one more pass, because {generation.obstacle or 'generation did not give them'}.")
            return policy.logprobs(batch.tokens)
        return batch.logprobs or []

    def embed(self, batch: Rollouts, policy: PolicyPass, rows: list[int]) -> Any:
        if self.embedder is not None:
            return self.embedder([batch.texts[row] for row in rows]) if rows else []
        missing = [batch.tokens[row] for row in rows] if batch.embeddings is None else []
        if missing:
            self.warn("The policy's embeddings take a pass of their own with this kind of generation.")
        # This is called even if nothing is missing here, because another rank may need the pass.
        computed = policy.embeddings(missing)
        return computed if batch.embeddings is None else batch.embeddings[rows]

    def _obstacle(self, generation: Generation) -> str | None:
        return generation.obstacle or (self.vllm_entropy.obstacle if self.vllm_entropy else None)


def generation_obstacle(*, has_rollout_func: bool, has_tools: bool, is_continuous: bool) -> str | None:
    if has_rollout_func:
        return "a rollout_func does the generating"
    if has_tools:
        return "tools make a completion in several turns"
    return "continuous batching mixes the rollouts' tokens" if is_continuous else None


def _mean_logprobs(
    rollouts: Sequence[TokenRollout], per_token: Sequence[Sequence[float | None]] | None
) -> list[float] | None:
    """Each rollout's mean, from what vLLM or a `rollout_func` returned. None if a generated token has no log-prob."""
    if per_token is None:
        return None
    means = []
    for rollout, values in zip(rollouts, per_token, strict=True):
        generated = [math.nan if value is None else float(value) for value in compress(values, rollout.generated)]
        means.append(fmean(generated or [0]) if len(values) >= len(rollout.generated) else math.nan)
    return means if all(map(math.isfinite, means)) else None
