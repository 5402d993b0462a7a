"""The one builder of tiny Llamas, and a word-level tokenizer for a generated task."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import torch
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from ..answers.tags import think_answer
from ..tasks.catalogue import TASKS
from ..tasks.prompts import CHOICE_INSTRUCTION, MATH_INSTRUCTION, PromptStyle, question_of
from ..tasks.rows import Item

SPECIAL_TOKENS = ("<pad>", "<end>")
_WORD = r" ?\w+|</?\w+>|[\s\S]"
_CHAT_TEMPLATE = (
    "{% for message in messages %}{{ message.content }}"
    "{{ eos_token if message.role == 'assistant' else '<reply>' }}{% endfor %}"
)


def tiny_tokenizer(task: str, traces: Sequence[Item]) -> PreTrainedTokenizerFast:
    """A tokenizer with one token for each word of the task and of its traces."""
    splitter = pre_tokenizers.Split(Regex(_WORD), behavior="isolated")
    train = TASKS[task].items(task, "train", None)
    test = TASKS[task].items(task, "test", None)
    texts = []
    for item in (*train, *test, *traces):
        prompt = PromptStyle().ask(item.question, item.options)
        texts.append(question_of(prompt))
        texts.append(think_answer(item.reasoning or "", item.answer))
    words = sorted({word for word, _ in splitter.pre_tokenize_str("".join(texts))})
    vocabulary = vocabulary_of(["<unk>", "<reply>", *words])
    tokenizer = Tokenizer(models.WordLevel(vocabulary, unk_token="<unk>"))
    tokenizer.pre_tokenizer = splitter
    tokenizer.decoder = decoders.Fuse()
    # The instruction is the same in every prompt, so one token is enough.
    tokenizer.add_tokens([CHOICE_INSTRUCTION if traces[0].options else MATH_INSTRUCTION])
    return wrapped_tokenizer(tokenizer, unk_token="<unk>", chat_template=_CHAT_TEMPLATE)


def save_tiny_model(folder: Path, seed: int, task: str, traces: Sequence[Item]) -> None:
    tokenizer = tiny_tokenizer(task, traces)
    tiny_llama(tokenizer, seed, layers=2, intermediate_size=192, window=256).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def tiny_llama(
    tokenizer: PreTrainedTokenizerFast, seed: int, layers: int, intermediate_size: int, window: int, **more: object
) -> LlamaForCausalLM:
    """A Llama with random weights from `seed`. `more` are further keys of `LlamaConfig`."""
    config = LlamaConfig(
        vocab_size=len(tokenizer),
        intermediate_size=intermediate_size,
        num_hidden_layers=layers,
        max_position_embeddings=window,
        bos_token_id=None,
        eos_token_id=tokenizer.eos_token_id,
        pad_token_id=tokenizer.pad_token_id,
        **{"hidden_size": 64, "num_attention_heads": 4} | more,
    )
    torch.manual_seed(seed)
    return LlamaForCausalLM(config)


def wrapped_tokenizer(tokenizer: Tokenizer, **more: str) -> PreTrainedTokenizerFast:
    """Wraps a tokenizer for transformers. Its vocabulary must start with `SPECIAL_TOKENS`."""
    pad_token, eos_token = SPECIAL_TOKENS
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token=pad_token, eos_token=eos_token, **more)


def vocabulary_of(words: Iterable[str]) -> dict[str, int]:
    return {word: number for number, word in enumerate([*SPECIAL_TOKENS, *words])}
