"""A policy's scores on a task's test prompts."""

from statistics import fmean

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ...tasks.toy_tasks import Corridor, SuiteTask
from .corridor import played_episodes

SAMPLES = 16


@torch.no_grad()
def held_out_measures(task: SuiteTask, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> dict[str, float]:
    """From 16 samples a prompt at temperature 1. Shares are in per cent. It leaves training's random numbers alone."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(task.seed)
        texts = _sampled(task, model, tokenizer)
    correct_by_prompt = []
    is_sound: list[bool] = []
    for index, prompt in enumerate(task.test):
        samples = texts[index * SAMPLES : (index + 1) * SAMPLES]
        correct_by_prompt.append([text for text in samples if task.reward(prompt, text) == 1])
        is_sound.extend(task.is_sound(prompt, text) for text in samples)
    return {
        "accuracy": 100 * fmean(map(len, correct_by_prompt)) / SAMPLES,
        "pass_at_16": 100 * fmean(map(bool, correct_by_prompt)),
        "distinct": fmean(len(set(map(task.answer, correct))) for correct in correct_by_prompt),
        "length": fmean(len(text.split()) for text in texts),
        "sound": 100 * fmean(is_sound),
    }


def _sampled(task: SuiteTask, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> list[str]:
    """The samples of all test prompts, with each prompt's in a row."""
    if isinstance(task, Corridor):
        return played_episodes(task, model, tokenizer, [prompt for prompt in task.test for _ in range(SAMPLES)])
    prompts = tokenizer(task.test, return_tensors="pt")
    ids = model.generate(
        **prompts, do_sample=True, top_k=0, num_return_sequences=SAMPLES, max_new_tokens=task.max_tokens
    )
    return list(tokenizer.batch_decode(ids[:, prompts["input_ids"].size(1) :].tolist(), skip_special_tokens=True))
