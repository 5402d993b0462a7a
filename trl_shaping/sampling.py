"""A checkpoint's completions for prompts."""

from collections.abc import Sequence

import torch
from tqdm.auto import tqdm
from transformers import AutoModelForCausalLM, AutoTokenizer

from .answers.transcript import Text, decode_completions


def sample_completions(
    checkpoint: str, prompts: Sequence[Text], *, max_new_tokens: int, seed: int, batch_size: int = 250
) -> list[str]:
    """The exact text of one completion for each prompt, sampled at temperature 1 from the whole vocabulary."""
    tokenizer = AutoTokenizer.from_pretrained(checkpoint, padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(checkpoint)
    ends = model.generation_config.eos_token_id
    end_ids = {tokenizer.eos_token_id, *(ends if isinstance(ends, list) else [ends])} - {None}
    texts = []
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        for start in tqdm(range(0, len(prompts), batch_size), desc="Sampling", delay=2):
            batch = list(prompts[start : start + batch_size])
            if isinstance(batch[0], str):
                inputs = tokenizer(batch, padding=True, return_tensors="pt")
            else:
                inputs = tokenizer.apply_chat_template(
                    batch, add_generation_prompt=True, padding=True, return_dict=True, return_tensors="pt"
                )
            sampling = {"do_sample": True, "temperature": 1.0, "top_k": 0, "top_p": 1.0, "use_cache": True}
            output = model.generate(**inputs, **sampling, max_new_tokens=max_new_tokens, eos_token_id=list(end_ids))
            completion_ids = output[:, inputs["input_ids"].size(1) :].tolist()
            dropped = {*end_ids, tokenizer.pad_token_id}
            texts += decode_completions(tokenizer, inputs["input_ids"].tolist(), completion_ids, dropped)
    return texts
