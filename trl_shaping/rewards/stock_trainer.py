"""What a reward function can learn from the stock TRL trainer that calls it."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, TypeAlias

from transformers import PreTrainedTokenizerBase

from ..answers.transcript import Text, decode_completions, with_parsed_parts

if TYPE_CHECKING:
    from trl import GRPOTrainer, RLOOTrainer

    StockTrainer: TypeAlias = GRPOTrainer | RLOOTrainer


def calling_trainer(kwargs: Mapping[str, object]) -> "StockTrainer | None":
    """TRL does not pass the trainer, but the logging function that it passes is a method of it."""
    trainer = getattr(kwargs.get("log_metric"), "__self__", None)
    return trainer if hasattr(trainer, "num_generations_eval") else None


def group_size_of(trainer: "StockTrainer") -> int:
    return int(trainer.num_generations if trainer.model.training else trainer.num_generations_eval)


def decoded_texts(
    trainer: "StockTrainer",
    prompts: Sequence[Text],
    completions: Sequence[Text],
    completion_ids: Sequence[Sequence[int]],
) -> list[str | None]:
    """What the model wrote, with special tokens and with reasoning that the chat template opened.

    It is None where a completion is not what TRL makes of those ids. A wrapper has then edited it, or it is an episode
    whose ids hold the tools' results too.
    """
    tokenizer = getattr(trainer.processing_class, "tokenizer", trainer.processing_class)
    prompt_ids: list[list[int]] = []
    for row, prompt in enumerate(prompts):
        is_repeat = row > 0 and prompt == prompts[row - 1]
        prompt_ids.append(prompt_ids[-1] if is_repeat else tokenizer.encode(_rendered(trainer, prompt)))
    texts = decode_completions(tokenizer, prompt_ids, completion_ids, trainer.eos_token_ids)
    exact: list[str | None] = []
    for text, completion, ids, before in zip(texts, completions, completion_ids, prompt_ids, strict=True):
        is_unedited = _is_unedited(tokenizer, completion, ids, before)
        exact.append(with_parsed_parts(text, completion) if is_unedited else None)
    return exact


def _rendered(trainer: "StockTrainer", prompt: Text) -> str:
    if isinstance(prompt, str):
        return prompt
    # With no chat template, a rollout_func has made the ids in its own way.
    if not trainer.processing_class.chat_template:
        return ""
    settings = {"chat_template": getattr(trainer, "chat_template", None), **trainer.chat_template_kwargs}
    return str(
        trainer.processing_class.apply_chat_template(prompt, tokenize=False, add_generation_prompt=True, **settings)
    )


def _is_unedited(
    tokenizer: PreTrainedTokenizerBase, completion: Text, ids: Sequence[int], prompt_ids: list[int]
) -> bool:
    from trl.chat_template_utils import parse_response

    text = tokenizer.decode(ids, skip_special_tokens=True)
    if completion in (text, [{"role": "assistant", "content": text}]):
        return True
    is_parsed = getattr(tokenizer, "response_template", None) or getattr(tokenizer, "response_schema", None)
    return bool(is_parsed) and completion == [parse_response(tokenizer, ids, prefix=prompt_ids)]
