"""The signals that only the policy can give: token entropy and its own embeddings."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from accelerate.utils import is_peft_model
from trl import GRPOTrainer
from trl.models import unwrap_model_for_generation

from .._names import InputError
from ..methods.stack import MethodStack
from .contract import VLLM_ATTRIBUTES, require_attributes
from .entropy_recorder import EntropyRecorder
from .policy_pass import PolicyPass
from .rollouts import Batch, TokenRollout, without_padding
from .vllm_entropy import VLLMEntropy

logger = logging.getLogger(__name__)


class ReadsSignals(GRPOTrainer):
    """Reads them during generation where it can, and otherwise in one more pass."""

    _stack: MethodStack
    _batch: Batch | None = None
    _vllm_entropy: VLLMEntropy | None = None
    _said: frozenset[str] = frozenset()

    def _prepare_signals(self) -> None:
        if self.use_vllm and self._stack.top_k:
            require_attributes(self.vllm_generation, VLLM_ATTRIBUTES)
            self._vllm_entropy = VLLMEntropy(self.vllm_generation, self.args.generation_kwargs or {}, self._stack.top_k)

    def _generate(self, prompts: list[Any]) -> Any:
        top_k = self._stack.top_k
        recorder: EntropyRecorder | VLLMEntropy | None = None
        if top_k and not self._entropy_obstacle:
            recorder = self._vllm_entropy or EntropyRecorder(self._causal_lm, top_k, self._sampling_temperature)
        with recorder.attached() if recorder else nullcontext():
            result = super()._generate(prompts)

        prompt_ids, completion_ids, tool_masks = result[:3]
        rows = zip(prompt_ids, completion_ids, tool_masks or [None] * len(prompt_ids), strict=True)
        generation_kwargs = self.args.generation_kwargs or {}
        rollouts = [without_padding(TokenRollout.of(*row), self._tokenizer, generation_kwargs) for row in rows]
        self._batch = Batch(rollouts, recorder.uncertainty(rollouts) if recorder else None)
        return result

    def _uncertainty(self, batch: Batch, policy: PolicyPass) -> list[float] | None:
        if self._stack.top_k is None:
            return None
        missing = batch.rollouts if batch.uncertainty is None else []
        if missing:
            reason = self._entropy_obstacle or "generation did not give it for each token"
            self._say_once(f"Token entropy takes one more pass, because {reason}.")
        computed = policy.uncertainty(missing, self._stack.top_k, self._sampling_temperature)
        return batch.uncertainty or computed

    def _policy_pass(self, has_images: bool) -> PolicyPass:
        args = self.args
        size = args.per_device_train_batch_size if self.model.training else args.per_device_eval_batch_size
        return PolicyPass(
            lambda: self._open_policy(has_images), self.accelerator.device, size, self._tokenizer.pad_token_id
        )

    def _say_once(self, message: str) -> None:
        if message not in self._said and self.accelerator.is_main_process:
            logger.warning(message)
        self._said |= {message}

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
    def _causal_lm(self) -> Any:
        model = self.accelerator.unwrap_model(self.model, keep_torch_compile=False)
        # A PeftModel generates through its base model, so a hook on it would never fire.
        return model.get_base_model() if is_peft_model(model) else model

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
