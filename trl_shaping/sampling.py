"""A checkpoint's completions for prompts."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from tqdm.auto import tqdm
from transformers import AutoModelForCausalLM, AutoTokenizer

from ._names import InputError
from .answers.transcript import Text, decode_completions


class Completion(NamedTuple):
    text: str  # exactly as written
    is_finished: bool  # false if it ran into the token limit


class Sampler:
    """A model or a LoRA adapter, sampled with transformers. The checkpoint's own sampling defaults are not used."""

    def __init__(
        self, checkpoint: str, *, device: str | None = None, dtype: str = "auto", trust_remote_code: bool = False
    ) -> None:
        self._checkpoint = checkpoint
        device_map = device or ("auto" if torch.accelerator.is_available() else None)
        try:
            self._tokenizer = AutoTokenizer.from_pretrained(
                checkpoint, padding_side="left", trust_remote_code=trust_remote_code
            )
            self._model = AutoModelForCausalLM.from_pretrained(
                checkpoint, dtype=dtype, device_map=device_map, trust_remote_code=trust_remote_code
            )
        except (OSError, ValueError) as error:
            raise InputError(f"Cannot load the model '{checkpoint}': {error}") from error
        self._tokenizer.pad_token = self._tokenizer.pad_token or self._tokenizer.eos_token
        ends = self._model.generation_config.eos_token_id
        self._end_ids = {self._tokenizer.eos_token_id, *(ends if isinstance(ends, list) else [ends])} - {None}

    def sample(
        self, prompts: Sequence[Text], *, max_new_tokens: int, seed: int, temperature: float = 1.0, top_p: float = 1.0
    ) -> list[Completion]:
        """One completion for each prompt, as one batch. Temperature 0 is greedy."""
        inputs = self._encode(list(prompts)).to(self._model.device)
        sampling = {"do_sample": True, "temperature": temperature, "top_k": 0, "top_p": top_p}
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed)
            output = self._model.generate(
                input_ids=inputs["input_ids"],
                attention_mask=inputs["attention_mask"],
                **(sampling if temperature else {"do_sample": False}),
                repetition_penalty=1.0,
                use_cache=True,
                max_new_tokens=max_new_tokens,
                eos_token_id=sorted(self._end_ids),
                pad_token_id=self._tokenizer.pad_token_id,
            )
        rows = output[:, inputs["input_ids"].size(1) :].tolist()
        ends = [next((t for t, token in enumerate(row) if token in self._end_ids), None) for row in rows]
        written = [row[:end] for row, end in zip(rows, ends, strict=True)]
        texts = decode_completions(self._tokenizer, inputs["input_ids"].tolist(), written, self._end_ids)
        return [Completion(text, end is not None) for text, end in zip(texts, ends, strict=True)]

    def _encode(self, prompts: list[Text]) -> Any:
        if isinstance(prompts[0], str):
            return self._tokenizer(prompts, padding=True, return_tensors="pt")
        if self._tokenizer.chat_template is None:
            raise InputError(f"'{self._checkpoint}' has no chat template, so it cannot be given chat prompts.")
        return self._tokenizer.apply_chat_template(
            prompts, add_generation_prompt=True, padding=True, return_dict=True, return_tensors="pt"
        )


def sample_completions(
    checkpoint: str, prompts: Sequence[Text], *, max_new_tokens: int, seed: int, batch_size: int = 250
) -> list[str]:
    """The exact text of one completion for each prompt, sampled at temperature 1 from the whole vocabulary."""
    sampler = Sampler(checkpoint)
    return [
        completion.text
        for start in tqdm(range(0, len(prompts), batch_size), desc="Sampling", delay=2)
        for completion in sampler.sample(
            prompts[start : start + batch_size], max_new_tokens=max_new_tokens, seed=seed + start
        )
    ]
