"""An untrained two-layer Llama and a word-level tokenizer for a generated task."""

from collections.abc import Sequence
from pathlib import Path

import torch
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from ..answers.tags import think_answer
from ..tasks.catalogue import TASKS
from ..tasks.prompts import CHOICE_INSTRUCTION, MATH_INSTRUCTION, PromptStyle, question_of
from ..tasks.rows import Item

_WORD = r" ?\w+|</?\w+>|[\s\S]"
_CHAT_TEMPLATE = (
    "{% for message in messages %}{{ message.content }}"
    "{{ eos_token if message.role == 'assistant' else '<reply>' }}{% endfor %}"
)


def tiny_tokenizer(task: str, traces: Sequence[Item]) -> PreTrainedTokenizerFast:
    splitter = pre_tokenizers.Split(Regex(_WORD), behavior="isolated")
    texts = [
        question_of(PromptStyle().ask(item.question, item.options)) + think_answer(item.reasoning or "", item.answer)
        for item in (*TASKS[task].items(task, "train", None), *TASKS[task].items(task, "test", None), *traces)
    ]
    words = sorted({word for word, _ in splitter.pre_tokenize_str("".join(texts))})
    vocabulary = {word: i for i, word in enumerate(["<pad>", "<end>", "<unk>", "<reply>", *words])}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, unk_token="<unk>"))
    tokenizer.pre_tokenizer = splitter
    tokenizer.decoder = decoders.Fuse()
    tokenizer.add_tokens(
        [CHOICE_INSTRUCTION if traces[0].options else MATH_INSTRUCTION]
    )  # the same in every prompt, so one token is enough
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        pad_token="<pad>",
        eos_token="<end>",
        unk_token="<unk>",
        chat_template=_CHAT_TEMPLATE,
    )


def save_tiny_model(folder: Path, seed: int, task: str, traces: Sequence[Item]) -> None:
    tokenizer = tiny_tokenizer(task, traces)
    tiny_llama(tokenizer, seed, layers=2, intermediate_size=192, window=256).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def tiny_llama(
    tokenizer: PreTrainedTokenizerFast, seed: int, layers: int, intermediate_size: int, window: int
) -> LlamaForCausalLM:
    config = LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=64,
        intermediate_size=intermediate_size,
        num_hidden_layers=layers,
        num_attention_heads=4,
        max_position_embeddings=window,
        bos_token_id=None,
        eos_token_id=tokenizer.eos_token_id,
        pad_token_id=tokenizer.pad_token_id,
    )
    torch.manual_seed(seed)
    return LlamaForCausalLM(config)
