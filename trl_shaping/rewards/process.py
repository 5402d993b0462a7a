"""EARS's correctness-gated process reward (Eq. 9-10)."""

import os
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from .._utils.devices import without_cudnn_attention
from .._utils.errors import InputError, require_positive
from .._utils.loading import as_device, as_dtype
from ..answers.tags import reasoning_of
from ..answers.transcript import Text
from ..functional import aggregate_heads
from ..reward_model.checkpoint import cast_backbone, load_reward_model, read_description
from ..reward_model.inputs import InputEncoder, padded_batch
from .attributes import is_plain_function
from .inputs import completion_texts
from .results import RewardFunc, scores_of
from .stock_trainer import calling_trainer
from .verifiable import set_correctness_reward


class GatedProcessReward:
    """The mean of a frozen reward model's two highest heads for a correct answer, and exactly 0 for any other.

    It is unweighted: the paper's 0.5 goes in `reward_weights`. The weights load on the first call.

    Args:
        model_name_or_path: What `ProcessRewardTrainer` saved.
        aggregation: "top_mean" for the mean of the `top_w` highest heads, or "median".
        top_w: 2 by default, or 1 for a model with one head.
        gate: A correctness reward, or None to pay every rollout. Where it gives None, so does this.
        gate_threshold: The least value of `gate` that counts as correct.
        require_reasoning: Pay 0 for an empty trace, which the model was not trained on.
        device: By default the calling trainer's, or else the current accelerator.
        dtype: The backbone's dtype. By default it is as saved, except that float32 becomes bfloat16 on an accelerator.
            The heads are always in float32.
        batch_size: How many traces go through the model at once.
        trust_remote_code: Allow a model that brings its own code.
    """

    reward_role = "process"

    def __init__(
        self,
        model_name_or_path: str | os.PathLike[str],
        *,
        aggregation: str = "top_mean",
        top_w: int | None = None,
        gate: RewardFunc | None = set_correctness_reward,
        gate_threshold: float = 1.0,
        require_reasoning: bool = False,
        batch_size: int = 8,
        device: str | torch.device | None = None,
        dtype: str | torch.dtype = "auto",
        trust_remote_code: bool = False,
    ) -> None:
        self.__name__ = "gated_process_reward"
        self._checkpoint = os.fspath(model_name_or_path)
        self._description = read_description(self._checkpoint, trust_remote_code)
        top_w = min(2, len(self.teachers)) if top_w is None else top_w
        self._aggregate = partial(aggregate_heads, aggregation=aggregation, top_w=top_w)
        # This trial call checks the settings against the number of heads.
        self._aggregate(torch.zeros(1, len(self.teachers)))
        if gate is not None and not is_plain_function(gate):
            raise InputError(f"gate must be a plain reward function, or None for no gate, but got {gate!r:.100}.")
        if isinstance(gate_threshold, bool) or not isinstance(gate_threshold, int | float):
            raise InputError(f"gate_threshold must be a number, but got {gate_threshold!r}.")
        require_positive(int, batch_size=batch_size)
        self.base_rewards = [] if gate is None else [gate]
        self._gate_threshold = gate_threshold
        self._require_reasoning = require_reasoning
        self._batch_size = batch_size
        self._device = as_device(device)
        self._dtype = as_dtype(dtype)
        self._trust_remote_code = trust_remote_code
        self._loaded: tuple[PreTrainedModel, InputEncoder] | None = None

    @property
    def teachers(self) -> list[str]:
        """The names of the heads, in order."""
        return list(self._description.teachers)

    def __call__(self, prompts: Sequence[Text], completions: Sequence[Text], **kwargs: Any) -> list[float | None]:
        trainer = calling_trainer(kwargs)
        # The model loads even if no answer is correct yet, so that a fault shows in the first step.
        self._load(trainer.accelerator.device if trainer else None)
        texts = completion_texts(prompts, completions, **kwargs)
        verdicts: Sequence[float | None] = [self._gate_threshold] * len(texts)
        for gate in self.base_rewards:
            verdicts = scores_of(gate, prompts, completions, kwargs)
        paid = []
        for row, verdict in enumerate(verdicts):
            is_correct = verdict is not None and verdict >= self._gate_threshold
            if is_correct and (not self._require_reasoning or reasoning_of(texts[row])):
                paid.append(row)
        heads = self.head_scores([prompts[i] for i in paid], [texts[i] for i in paid])
        rewards = dict(zip(paid, self._aggregate(heads).tolist(), strict=True))
        if kwargs.get("log_metric") and texts:
            kwargs["log_metric"]("process/paid_share", len(paid) / len(texts))
        return [None if verdict is None else rewards.get(i, 0.0) for i, verdict in enumerate(verdicts)]

    @torch.no_grad()
    @without_cudnn_attention()
    def head_scores(self, questions: Sequence[Text], traces: Sequence[str]) -> Tensor:
        """The scores, shaped [rows, heads], with no gate. It takes prompts or questions, and completions or traces."""
        model, encode = self._load(None)
        rows = list(map(tuple, encode(questions, traces)))
        # Sorting saves padding. Each distinct row runs once, so that equal traces tie exactly.
        distinct = sorted(dict.fromkeys(rows), key=len, reverse=True)
        scores: dict[tuple[int, ...], Tensor] = {}
        for start in range(0, len(distinct), self._batch_size):
            batch = distinct[start : start + self._batch_size]
            inputs = padded_batch(batch, model.config.get_text_config().pad_token_id)
            logits = model(**{name: tensor.to(model.device) for name, tensor in inputs.items()}).logits.float().cpu()
            # TRL would take NaN for "no reward", and carry on.
            if not logits.isfinite().all():
                raise ValueError(f"The reward model '{self._checkpoint}' gave NaN or infinity in {model.dtype}.")
            scores.update(zip(batch, logits, strict=True))
        return torch.stack([scores[row] for row in rows]) if rows else torch.empty(0, len(self.teachers))

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_loaded": None}

    def _load(self, trainer_device: torch.device | None) -> tuple[PreTrainedModel, InputEncoder]:
        if self._loaded is None:
            model, tokenizer = load_reward_model(self._checkpoint, self._trust_remote_code)
            model.config.get_text_config().use_cache = False
            accelerator = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
            encode = InputEncoder(tokenizer, self._description.input_template, self._description.max_length)
            device = torch.device(self._device or trainer_device or accelerator or "cpu")
            if isinstance(self._dtype, torch.dtype):
                dtype = self._dtype
            else:
                # With "auto", an accelerator runs a float32 backbone in bfloat16, at half the memory.
                is_wasteful = device.type != "cpu" and model.dtype == torch.float32
                dtype = torch.bfloat16 if is_wasteful else model.dtype
            cast_backbone(model, dtype)
            self._loaded = model.to(device), encode
        return self._loaded
