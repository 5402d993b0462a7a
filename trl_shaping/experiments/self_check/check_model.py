"""The tiny model, prompts and rewards that the checks train with."""

import string
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from tokenizers import Tokenizer, decoders, models
from transformers import LlamaForCausalLM
from trl import GRPOTrainer

from ..tiny_model import tiny_llama, vocabulary_of, wrapped_tokenizer

GROUP_SIZE = 4
_LETTERS = string.ascii_letters + string.digits


def save_check_model(folder: Path) -> LlamaForCausalLM:
    """Returns the model. Its heads have a size that flash attention and vLLM take, and a token is one character."""
    characters = Tokenizer(models.BPE(vocabulary_of(_LETTERS), []))
    characters.decoder = decoders.Fuse()
    tokenizer = wrapped_tokenizer(characters)
    shape = {"hidden_size": 128, "num_attention_heads": 2, "initializer_range": 0.05}
    with torch.random.fork_rng(devices=[]):
        model = tiny_llama(tokenizer, seed=0, layers=2, intermediate_size=256, window=128, **shape)
    # Larger logits make the entropy differ between tokens.
    model.lm_head.weight.data *= 4
    for weight in model.parameters():
        # After this rounding, every precision starts from the same weights.
        weight.data = weight.data.bfloat16().float()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model.eval()


def prompts(count: int) -> Dataset:
    return Dataset.from_dict({"prompt": [f"{_LETTERS[: 20 + i % 7]}{i}" for i in range(count)]})


def token_sum_reward(prompts: Sequence[str], completion_ids: Sequence[Sequence[int]], **kwargs: object) -> list[float]:
    """An arbitrary reward. It is 0 for every third prompt, so that some groups are level."""
    rewards = []
    for prompt, ids in zip(prompts, completion_ids, strict=True):
        is_level = len(prompt) % 3 == 0
        rewards.append(0.0 if is_level else float(sum(ids) % 3))
    return rewards


def fixed_rollouts(prompts: Sequence[str], trainer: GRPOTrainer) -> dict[str, Any]:
    """A `rollout_func` whose completions depend only on their place in the batch, and vary in length."""
    encode = trainer.processing_class
    first = trainer.accelerator.process_index * len(prompts)
    texts = []
    for place in range(first, first + len(prompts)):
        start = place % 50
        length = 2 + place * 7 % 23
        texts.append((_LETTERS * 2)[start : start + length] + "<end>")
    return {"prompt_ids": encode(prompts)["input_ids"], "completion_ids": encode(texts)["input_ids"], "logprobs": None}


def answer_of(text: str) -> int:
    return sum(map(ord, text)) % 3


def letter_counts(texts: Sequence[str]) -> list[list[float]]:
    """An embedding of each text. The leading 1 keeps an empty text's vector from being zero."""
    return [[1.0, *(text.count(letter) for letter in _LETTERS)] for text in texts]
