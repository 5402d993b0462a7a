"""From prompts' token ids to completions' token ids. Neither engine uses the checkpoint's own sampling defaults."""

from pathlib import Path
from typing import NamedTuple

import torch
from huggingface_hub import snapshot_download
from transformers import AutoModelForCausalLM

from .._utils.devices import seeded
from .._utils.errors import InputError
from .checkpoints import adapter_config
from .finished_rows import dropping_finished_rows

# vLLM accepts only these as its highest rank.
_LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)


class Sampling(NamedTuple):
    max_new_tokens: int
    # A temperature of 0 means greedy decoding.
    temperature: float
    top_p: float
    end_ids: list[int]
    window: int | None

    def token_limit(self, prompt: list[int]) -> int:
        """The most new tokens that this prompt can have. Every engine keeps to it."""
        if self.window and len(prompt) >= self.window:
            raise InputError(f"A prompt has {len(prompt)} tokens, but the model's window is {self.window}.")
        return min(self.max_new_tokens, self.window - len(prompt)) if self.window else self.max_new_tokens


class Generated(NamedTuple):
    # The ids include the end token, if there is one.
    ids: list[int]
    has_ended: bool


class TransformersEngine:
    def __init__(self, checkpoint: str, device: str | None, **options: object) -> None:
        device_map = device or ("auto" if torch.accelerator.is_available() else None)
        self._model = AutoModelForCausalLM.from_pretrained(checkpoint, device_map=device_map, **options)

    def generate(self, prompts: list[list[int]], sampling: Sampling, seeds: list[int]) -> list[Generated]:
        """A batch stops when its longest prompt fills the window, and the rows that still have room then go on."""
        results = [Generated([], False) for _ in prompts]
        token_limits = list(map(sampling.token_limit, prompts))
        with seeded(self._model.device, seeds[0]), dropping_finished_rows(self._model):
            while True:
                going = [i for i, row in enumerate(results) if not row.has_ended and len(row.ids) < token_limits[i]]
                if not going:
                    break
                count = min(token_limits[i] - len(results[i].ids) for i in going)
                more = self._continued([prompts[i] + results[i].ids for i in going], sampling, count)
                for i, row in zip(going, more, strict=True):
                    results[i] = Generated(results[i].ids + row.ids, row.has_ended)
        return results

    def _continued(self, prompts: list[list[int]], sampling: Sampling, count: int) -> list[Generated]:
        width = max(map(len, prompts))
        pad = (sampling.end_ids or [0])[0]
        ids = torch.tensor([[pad] * (width - len(row)) + row for row in prompts], device=self._model.device)
        mask = torch.tensor([[0] * (width - len(row)) + [1] * len(row) for row in prompts], device=ids.device)
        random = {"do_sample": True, "temperature": float(sampling.temperature), "top_k": 0, "top_p": sampling.top_p}
        output = self._model.generate(
            input_ids=ids,
            attention_mask=mask,
            **(random if sampling.temperature else {"do_sample": False}),
            repetition_penalty=1.0,
            use_cache=True,
            max_new_tokens=count,
            eos_token_id=sampling.end_ids or None,
            pad_token_id=pad,
        )
        return [_until_end(row, sampling.end_ids) for row in output[:, width:].tolist()]


class VLLMEngine:
    def __init__(self, checkpoint: str, **options: object) -> None:
        try:
            import vllm
            from vllm.lora.request import LoRARequest
        except ImportError as error:
            raise InputError("use_vllm needs vLLM. Install it with: pip install 'trl-shaping[vllm]'") from error
        self._vllm = vllm
        self._lora = None
        adapter = adapter_config(checkpoint)
        if adapter:
            rank = max([adapter["r"], *(adapter.get("rank_pattern") or {}).values()])
            most = next((allowed for allowed in _LORA_RANKS if allowed >= rank), rank)
            options = {"enable_lora": True, "max_lora_rank": most} | options
            folder = checkpoint if Path(checkpoint).is_dir() else snapshot_download(checkpoint)
            self._lora = LoRARequest("adapter", 1, folder)
            checkpoint = adapter["base_model_name_or_path"]
        self._llm = vllm.LLM(model=checkpoint, **{"generation_config": "vllm"} | options)

    def generate(self, prompts: list[list[int]], sampling: Sampling, seeds: list[int]) -> list[Generated]:
        shared = {"temperature": sampling.temperature, "top_p": sampling.top_p, "stop_token_ids": sampling.end_ids}
        # Each prompt gets its own seed, since equal prompts with one seed would give equal samples.
        settings = [
            self._vllm.SamplingParams(max_tokens=sampling.token_limit(prompt), seed=seed, **shared)
            for prompt, seed in zip(prompts, seeds, strict=True)
        ]
        outputs = self._llm.generate(
            [{"prompt_token_ids": ids} for ids in prompts],
            sampling_params=settings,
            lora_request=self._lora,
            use_tqdm=False,
        )
        completions = [output.outputs[0] for output in outputs]
        return [Generated(list(completion.token_ids), completion.finish_reason == "stop") for completion in completions]


def _until_end(row: list[int], end_ids: list[int]) -> Generated:
    """The row without the padding that follows its end token."""
    for length, token in enumerate(row, start=1):
        if token in end_ids:
            return Generated(row[:length], has_ended=True)
    return Generated(row, has_ended=False)
