"""An engine that asks a running `vllm serve`, in token ids, so that it samples what the other engines do."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import openai

from .._utils.errors import InputError
from .._utils.secrets import blot_out
from .client import openai_client
from .engines import Generated, Sampling

_REQUESTS_AT_ONCE = 256
_TIMEOUT = 3600  # a request waits behind all the others
_PLAIN_SAMPLING = {"top_k": 0, "min_p": 0.0, "repetition_penalty": 1.0}  # or the server takes the checkpoint's


class VLLMServerEngine:
    def __init__(self, base_url: str, checkpoint: str, served_name: str | None) -> None:
        url = urlsplit(base_url)
        self._url = base_url
        api_url = url._replace(path=url.path.rstrip("/").removesuffix("/v1") + "/v1").geturl()
        self._client = openai_client(api_url, os.environ.get("VLLM_API_KEY"), _TIMEOUT)
        try:
            served = [card.to_dict() for card in self._client.models.list()]
        except openai.APIError as error:
            raise InputError(
                f"Cannot reach the vLLM server at {self._url}: {blot_out(str(error), self._url)}"
            ) from None
        card = _card_of(served, checkpoint, served_name)
        if card is None:
            raise InputError(
                f"The vLLM server at {self._url} serves {', '.join(card['id'] for card in served)}, and not "
                f"'{served_name or checkpoint}'. If one of those is this model, name it in vllm_server_model."
            )
        self._name = card["id"]
        # An adapter has its base model's window.
        self.window: int | None = card.get("max_model_len") or served[0].get("max_model_len")

    def generate(self, prompts: list[list[int]], sampling: Sampling, seeds: list[int]) -> list[Generated]:
        pool = ThreadPoolExecutor(_REQUESTS_AT_ONCE)
        try:
            return list(pool.map(lambda prompt, seed: self._complete(prompt, sampling, seed), prompts, seeds))
        except openai.APIError as error:
            raise InputError(
                f"The vLLM server at {self._url} failed: {blot_out(str(error), self._url)}\n"
                "The same command asks only for what is not saved."
            ) from None
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def _complete(self, prompt: list[int], sampling: Sampling, seed: int) -> Generated:
        choice = self._client.completions.create(
            model=self._name,
            prompt=prompt,
            max_tokens=sampling.token_limit(prompt),
            temperature=sampling.temperature,
            top_p=sampling.top_p,
            seed=seed,
            extra_body=_PLAIN_SAMPLING | {"stop_token_ids": sampling.end_ids, "return_token_ids": True},
        ).choices[0]
        if getattr(choice, "token_ids", None) is None or choice.finish_reason not in ("stop", "length"):
            raise InputError(f"The server at {self._url} gave no finished token ids ({choice.finish_reason}).")
        return Generated(choice.token_ids, choice.finish_reason == "stop")


def _card_of(served: list[dict[str, Any]], checkpoint: str, served_name: str | None) -> dict[str, Any] | None:
    def is_wanted(card: dict[str, Any]) -> bool:
        if served_name:
            return bool(card["id"] == served_name)
        return Path(card.get("root") or card["id"]).resolve() == Path(checkpoint).resolve() or card["id"] == checkpoint

    return next(filter(is_wanted, served), None)
