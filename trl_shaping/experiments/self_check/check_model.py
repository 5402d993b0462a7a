"""The tiny model, prompts and rewards that the checks train with."""

import string
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from tokenizers import Tokenizer, decoders, models
from trl import GRPOTrainer

from ..tiny_model import tiny_llama, vocabulary_of, wrapped_tokenizer

GROUP_SIZE = 4
_LETTERS = string.ascii_letters + string.digits


def save_check_model(folder: Path) -> Any:
    """Returns the model. Its heads have a size that flash attention and vLLM take, and a token is one character."""
    characters = Tokenizer(models.BPE(vocabulary_of(_LETTERS), []))
    characters.decoder = decoders.Fuse()
    tokenizer = wrapped_tokenizer(characters)
    shape = {"hidden_size": 128, "num_attention_heads": 2, "initializer_range": 0.05}
    with torch.random.fork_rng(devices=[]):
        model = tiny_llama(tokenizer, seed=0, layers=2, intermediate_size=256, window=128, **shape)
    model.lm_head.weight.data *= 4  # so that the entropy differs between tokens
    for weight in model.parameters():
        weight.data = weight.data.bfloat16().float()  # every precision then starts from the same weights
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model.eval()


def prompts(count: int) -> Dataset:
    return Dataset.from_dict({"prompt": [f"{_LETTERS[: 20 + i % 7]}{i}" for i in range(count)]})


def token_sum_reward(prompts: Sequence[str], completion_ids: Sequence[Sequence[int]], **kwargs: Any) -> list[float]:
    """Arbitrary, and 0 for every third prompt, so that some groups are level."""
    return [float(sum(ids) % 3 * (len(prompt) % 3 > 0)) for prompt, ids in zip(prompts, completion_ids, strict=True)]


def fixed_rollouts(prompts: Sequence[str], trainer: GRPOTrainer) -> dict[str, Any]:
    encode = trainer.processing_class
    first = trainer.accelerator.process_index * len(prompts)
    texts = [(_LETTERS * 2)[i % 50 :][: 2 + i * 7 % 23] + "<end>" for i in range(first, first + len(prompts))]
    return {"prompt_ids": encode(prompts)["input_ids"], "completion_ids": encode(texts)["input_ids"], "logprobs": None}


def answer_of(text: str) -> int:
    return sum(map(ord, text)) % 3


def letter_counts(texts: Sequence[str]) -> list[list[float]]:
    return [[1.0, *(text.count(letter) for letter in _LETTERS)] for text in texts]
