"""A reward model as a reward function, so that it can be called on only some rollouts."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer, PreTrainedModel, PreTrainedTokenizerBase

from .._utils.loading import apart_from_training
from ..answers.transcript import Text
from ..sampling.checkpoints import loading_model
from .entries import reward_name
from .stock_trainer import calling_trainer

if TYPE_CHECKING:
    from .stock_trainer import StockTrainer


class ClassifierReward:
    """The logit of a sequence classifier on the prompt and the completion, as TRL reads a reward model.

    Args:
        model: The classifier or its name. One that is named loads on the first call, onto the trainer's device.
        tokenizer: By default the model's own.
        is_sharded: Each pass of the model needs every rank.
    """

    reward_role = "other"

    def __init__(
        self, model: str | PreTrainedModel, tokenizer: PreTrainedTokenizerBase = None, is_sharded: bool = False
    ) -> None:
        self.is_sharded = is_sharded
        self.__name__ = reward_name(model)
        self._model: PreTrainedModel = model
        self._tokenizer = tokenizer

    def __call__(self, prompts: Sequence[Text], completions: Sequence[Text], **kwargs: object) -> list[float]:
        trainer = calling_trainer(kwargs)
        if self._tokenizer is None:
            self._load(trainer)
        template_settings = trainer.chat_template_kwargs if trainer else {}
        texts = []
        for prompt, completion in zip(prompts, completions, strict=True):
            if isinstance(prompt, str):
                texts.append(f"{prompt}{completion}")
            else:
                chat = [*prompt, *completion]
                texts.append(self._tokenizer.apply_chat_template(chat, tokenize=False, **template_settings))
        inputs = self._tokenizer(
            text=texts, return_tensors="pt", padding=True, padding_side="right", add_special_tokens=False
        )
        device = next(self._model.parameters()).device
        with torch.inference_mode():
            scores: list[float] = self._model(**inputs.to(device)).logits[:, 0].tolist()
        return scores

    def _load(self, trainer: "StockTrainer | None") -> None:
        path = self._model if isinstance(self._model, str) else self._model.config.name_or_path
        with loading_model(path), apart_from_training():
            tokenizer = AutoTokenizer.from_pretrained(path)
            if isinstance(self._model, str):
                self._model = AutoModelForSequenceClassification.from_pretrained(path, num_labels=1)
        if tokenizer.pad_token_id is None:
            tokenizer.pad_token = tokenizer.eos_token
        # The classifier reads the last token that is not padding.
        self._model.config.get_text_config().pad_token_id = tokenizer.pad_token_id
        self._model.eval()
        if trainer:
            self._model.to(trainer.accelerator.device)
        self._tokenizer = tokenizer
