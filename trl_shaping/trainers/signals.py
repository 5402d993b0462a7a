"""The signals that take a model: token entropy and embeddings."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from trl.models import unwrap_model_for_generation

from .._names import InputError
from .base import TrainerPart
from .contract import VLLM_ATTRIBUTES, require_attributes
from .policy_pass import PolicyPass
from .recorders import EntropyRecorder, StateRecorder
from .rollouts import Batch, TokenRollout, without_padding
from .vllm_entropy import VLLMEntropy


class ReadsSignals(TrainerPart):
    """Reads them during generation where it can, and otherwise in one more pass."""

    _batch: Batch | None = None
    _vllm_entropy: VLLMEntropy | None = None

    def _prepare_signals(self) -> None:
        self._embedder = self._stack.load_embedder(self.accelerator.device)
        if self.use_vllm and self._top_k:
            require_attributes(self.vllm_generation, VLLM_ATTRIBUTES)
            self._vllm_entropy = VLLMEntropy(self.vllm_generation, self.args.generation_kwargs or {}, self._top_k)

    def _needs(self) -> frozenset[str]:
        """The signals of the next batch."""
        return self._stack.needs

    def _generate(self, prompts: list[Any]) -> Any:
        needs, top_k = self._needs(), self._top_k
        entropy: EntropyRecorder | VLLMEntropy | None = None
        if top_k and "uncertainty" in needs and not self._entropy_obstacle:
            entropy = self._vllm_entropy or EntropyRecorder(self._causal_lm, top_k, self._sampling_temperature)
        states = None
        if "embeddings" in needs and self._embedder is None and not (self.use_vllm or self._entropy_obstacle):
            states = StateRecorder(self._causal_lm, torch.tensor(self.eos_token_ids, device=self.accelerator.device))
        with entropy.attached() if entropy else nullcontext(), states.attached() if states else nullcontext():
            result = super()._generate(prompts)

        prompt_ids, completion_ids, tool_masks = result[:3]
        rows = zip(prompt_ids, completion_ids, tool_masks or [None] * len(prompt_ids), strict=True)
        generation_kwargs = self.args.generation_kwargs or {}
        rollouts = [without_padding(TokenRollout.of(*row), self._tokenizer, generation_kwargs) for row in rows]
        self._batch = Batch(
            rollouts,
            needs,
            uncertainty=entropy.uncertainty(rollouts) if entropy else None,
            embeddings=states.embeddings(rollouts) if states else None,
        )
        return result

    def _uncertainty(self, batch: Batch, policy: PolicyPass) -> list[float] | None:
        if "uncertainty" not in batch.needs or self._top_k is None:
            return None
        missing = batch.rollouts if batch.uncertainty is None else []
        if missing:
            reason = self._entropy_obstacle or "generation did not give it for each token"
            self._say_once(f"Token entropy takes one more pass, because {reason}.")
        computed = policy.uncertainty(missing, self._top_k, self._sampling_temperature)
        return batch.uncertainty or computed

    def _embed(self, batch: Batch, policy: PolicyPass, rows: list[int]) -> Any:
        if self._embedder is not None:
            return self._embedder([batch.texts[row] for row in rows]) if rows else []
        missing = [batch.rollouts[row] for row in rows] if batch.embeddings is None else []
        if missing:
            self._say_once("The policy's embeddings take a pass of their own with this kind of generation.")
        computed = policy.embeddings(missing)
        return computed if batch.embeddings is None else batch.embeddings[rows]

    def _policy_pass(self, has_images: bool) -> PolicyPass:
        args = self.args
        size = args.per_device_train_batch_size if self.model.training else args.per_device_eval_batch_size
        return PolicyPass(
            lambda: self._open_policy(has_images), self.accelerator.device, size, self._tokenizer.pad_token_id
        )

    @property
    def _entropy_obstacle(self) -> str | None:
        if self.rollout_func:
            return "a rollout_func does the generating"
        if self.tools:
            return "tools make a completion in several turns"
        if self._vllm_entropy:
            return self._vllm_entropy.obstacle
        if self.use_transformers_continuous_batching:
            return "continuous batching mixes the rollouts' tokens"
        return None

    @property
    def _sampling_temperature(self) -> float:
        return float((self.args.generation_kwargs or {}).get("temperature") or self.temperature)

    @contextmanager
    def _open_policy(self, has_images: bool) -> Iterator[Any]:
        if has_images:
            raise InputError(
                "The extra pass for token entropy or policy embeddings reads text only, but the batch has images. "
                "Generate with plain transformers for EARS, and use a sentence-transformers model for VANE."
            )
        with (
            unwrap_model_for_generation(
                self.model_wrapped,
                self.accelerator,
                gather_deepspeed3_params=self.args.ds3_gather_for_generation,
                gradient_checkpointing_kwargs=self.args.gradient_checkpointing_kwargs,
            ) as model,
            self._dist.summon_full_params(self.model_wrapped, recurse=False),
            self.accelerator.autocast(),
        ):
            yield model
