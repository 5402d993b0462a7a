"""A model or a LoRA adapter that is sampled here or by its vLLM server."""

import gc
import hashlib
import json
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from transformers import PreTrainedTokenizerBase

from .._utils.errors import InputError, require_positive
from .._utils.settings import setting
from .._utils.yaml_text import inline_mapping
from ..answers.transcript import Text, decode_completions
from .checkpoints import end_token_ids, load_tokenizer, loading_model, model_window, weights_fingerprint
from .engines import Generated, Sampling, TransformersEngine, VLLMEngine
from .vllm_server import VLLMServerEngine

logger = logging.getLogger(__name__)

Engine = TransformersEngine | VLLMEngine | VLLMServerEngine


class Request(NamedTuple):
    question: str
    prompt: Text
    # This number tells apart several completions of one prompt.
    draw: int = 0

    @property
    def key(self) -> str:
        """Saved replies and samples are found by this, so it must not change."""
        return hashlib.sha256(json.dumps([self.prompt, self.draw], sort_keys=True).encode()).hexdigest()[:32]


class Completion(NamedTuple):
    # The text is exactly as the model wrote it.
    text: str
    # The reason is "stop" or "length".
    finish_reason: str


@dataclass(kw_only=True)
class LocalModel:
    model_name_or_path: str = setting("", "A Hub id or a folder, of a model or a LoRA adapter.")
    max_new_tokens: int = setting(1024, "The limit on a completion's length.")
    temperature: float = setting(1.0, "0 is greedy.")
    top_p: float = setting(1.0, "The share of the probability to sample from.")
    seed: int = setting(0, "The seed of the sampling.")
    batch_size: int | None = setting(None, "How many completions are made and saved at once: 16, or 1024 with vLLM.")
    device: str | None = setting(None, "For transformers. By default, the model is spread over the accelerators.")
    dtype: str = setting("auto", "By default as saved.")
    trust_remote_code: bool = setting(False, "Allow a model that brings its own code.")
    chat_template_kwargs: str | None = setting(None, "A mapping of arguments for the chat template, as in TRL.")
    use_vllm: bool = setting(False, "Sample with vLLM.")
    vllm_kwargs: str | None = setting(None, "A mapping of arguments for vllm.LLM, such as tensor_parallel_size.")
    vllm_server_base_url: str | None = setting(None, "Sample from a running `vllm serve` of this model.")
    vllm_server_model: str | None = setting(None, "The model's name on that server, if it has another there.")

    def __post_init__(self) -> None:
        require_positive(int, max_new_tokens=self.max_new_tokens, batch_size=self.batch_size or 1)
        require_positive(float, or_zero=True, temperature=self.temperature)
        require_positive(int, or_zero=True, seed=self.seed)
        if not isinstance(self.top_p, int | float) or not 0 < self.top_p <= 1:
            raise InputError(f"top_p must be above 0 and at most 1, but got {self.top_p!r}.")
        if self.vllm_server_base_url is not None:
            if not str(self.vllm_server_base_url).startswith(("http://", "https://")):
                raise InputError("vllm_server_base_url must start with http:// or https://.")
            if self.vllm_kwargs:
                raise InputError("vllm_kwargs does not reach a server. Give those settings to `vllm serve`.")
        self.template_options = inline_mapping("chat_template_kwargs", self.chat_template_kwargs)
        self._tokenizer: PreTrainedTokenizerBase = None
        self._engine: Engine | None = None

    @property
    def default_name(self) -> str:
        return self.model_name_or_path.rstrip("/").rpartition("/")[2]

    @property
    def settings(self) -> dict[str, Any]:
        """What a finished completion depends on."""
        plain = {name: getattr(self, name) for name in ("model_name_or_path", "temperature", "top_p", "seed")}
        if self.template_options:
            plain["chat_template_kwargs"] = self.template_options
        return plain | {"weights_fingerprint": weights_fingerprint(self.model_name_or_path)}

    @property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        self.prepare()
        return self._tokenizer

    @property
    def rows_a_batch(self) -> int:
        return self.batch_size or (1024 if self.use_vllm or self.vllm_server_base_url else 16)

    def prepare(self) -> None:
        """Loads the tokenizer, so that a wrong name shows early. The weights wait until they are needed."""
        with loading_model(self.model_name_or_path):
            self._tokenizer = self._tokenizer or load_tokenizer(self.model_name_or_path, self.trust_remote_code)
        if self.vllm_server_base_url and self._engine is None:
            self._engine = VLLMServerEngine(self.vllm_server_base_url, self.model_name_or_path, self.vllm_server_model)

    def sample(self, requests: Sequence[Request]) -> Iterator[list[tuple[Request, Completion]]]:
        """Yields the completions batch by batch.

        Given the requests that an earlier call had left, it gives what that call would have.
        """
        if not requests:
            return
        sampling = self._sampling(requests)
        limits = self.token_limits(requests)
        if limits["least"] < self.max_new_tokens:
            logger.warning(
                "max_new_tokens is %s, but the model's window is %s tokens, so a completion is cut off after %s to %s.",
                self.max_new_tokens,
                limits["window"],
                limits["least"],
                limits["most"],
            )
        # Prompts of a similar length need little padding.
        requests = sorted(requests, key=lambda request: -len(request.question))
        size = self.rows_a_batch
        for start in range(0, len(requests), size):
            batch = requests[start : start + size]
            prompts = [self._encode(request.prompt) for request in batch]
            seeds = [self.seed + int(request.key[:12], 16) for request in batch]
            rows = self.generate(prompts, sampling, seeds)
            texts = decode_completions(self._tokenizer, prompts, [row.ids for row in rows], sampling.end_ids)
            endings = ["stop" if row.has_ended else "length" for row in rows]
            yield list(zip(batch, map(Completion, texts, endings), strict=True))

    def token_limits(self, requests: Sequence[Request]) -> dict[str, Any]:
        """The window, and the least and the most new tokens that it and `max_new_tokens` leave these requests."""
        sampling = self._sampling(requests)
        prompts = {repr(request.prompt): request.prompt for request in requests}
        limits = [sampling.token_limit(self._encode(prompt)) for prompt in prompts.values()]
        return {"window": sampling.window, "least": min(limits), "most": max(limits)}

    def generate(self, prompts: list[list[int]], sampling: Sampling, seeds: list[int]) -> list[Generated]:
        return self._loaded().generate(prompts, sampling, seeds)

    def sampling(self, is_chat: bool) -> Sampling:
        end_ids = end_token_ids(self.model_name_or_path, self.tokenizer, is_chat)
        return Sampling(self.max_new_tokens, self.temperature, self.top_p, end_ids, self._window())

    def _sampling(self, requests: Sequence[Request]) -> Sampling:
        return self.sampling(is_chat=not all(isinstance(request.prompt, str) for request in requests))

    def _window(self) -> int | None:
        if isinstance(self._engine, VLLMServerEngine) and self._engine.window:
            return self._engine.window
        chosen = self._vllm_options.get("max_model_len") if self.use_vllm else None
        if isinstance(chosen, int) and chosen > 0:
            return chosen
        with loading_model(self.model_name_or_path):
            return model_window(self.model_name_or_path, self.trust_remote_code)

    @property
    def _vllm_options(self) -> dict[str, Any]:
        options: Any = self.vllm_kwargs or {}
        if not isinstance(options, dict):
            raise InputError(f"vllm_kwargs must be a mapping, but got {options!r}.")
        return options

    def unload(self) -> None:
        self._engine = None
        gc.collect()

    def _encode(self, prompt: Text) -> list[int]:
        if isinstance(prompt, str):
            return list(self._tokenizer(prompt)["input_ids"])
        if self._tokenizer.chat_template is None:
            raise InputError(f"'{self.model_name_or_path}' has no chat template, so it cannot be given chat prompts.")
        options = {"add_generation_prompt": True, "return_dict": False} | self.template_options
        return list(self._tokenizer.apply_chat_template(prompt, **options))

    def _loaded(self) -> Engine:
        options: dict[str, Any] = {"dtype": self.dtype, "trust_remote_code": self.trust_remote_code}
        extra = self._vllm_options
        with loading_model(self.model_name_or_path):
            if self._engine is None and self.use_vllm:
                self._engine = VLLMEngine(self.model_name_or_path, **options | extra)
            elif self._engine is None:
                self._engine = TransformersEngine(self.model_name_or_path, self.device, **options)
        return self._engine
