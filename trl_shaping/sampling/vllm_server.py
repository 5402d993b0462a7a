"""The client of a running `vllm serve`, and an engine that samples from it in token ids, as the other engines do."""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import openai

from .._utils.errors import InputError
from .._utils.secrets import redact
from .client import openai_client
from .engines import Generated, Sampling

_REQUESTS_AT_ONCE = 256
# A request may wait behind all the others.
_TIMEOUT = 3600
# Without these, the server would take the checkpoint's own sampling settings.
_PLAIN_SAMPLING = {"top_k": 0, "min_p": 0.0, "repetition_penalty": 1.0}


class VLLMServer:
    """`cards` describe the models that it serves. The key is taken from VLLM_API_KEY."""

    def __init__(self, base_url: str) -> None:
        url = urlsplit(base_url)
        self.url = base_url
        root = url._replace(path=url.path.rstrip("/").removesuffix("/v1")).geturl()
        self._client = openai_client(root, os.environ.get("VLLM_API_KEY"), _TIMEOUT)
        with self.reporting_errors("Cannot reach the vLLM server at {url}: {error}"):
            listing: Any = self._client.get("v1/models", cast_to=object)
        self.cards: list[dict[str, Any]] = listing["data"]

    def post(self, route: str, **body: object) -> Any:
        return self._client.post(route, cast_to=object, body=body)

    @contextmanager
    def reporting_errors(self, message: str = "The vLLM server at {url} failed: {error}") -> Iterator[None]:
        try:
            yield
        except openai.APIError as error:
            raise InputError(message.format(url=self.url, error=redact(str(error), self.url))) from None


class VLLMServerEngine:
    def __init__(self, base_url: str, checkpoint: str, served_name: str | None) -> None:
        self._server = VLLMServer(base_url)
        self._url = base_url
        served = self._server.cards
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
        failure = "The vLLM server at {url} failed: {error}\nThe same command asks only for what is not saved."
        try:
            with self._server.reporting_errors(failure):
                return list(pool.map(lambda prompt, seed: self._complete(prompt, sampling, seed), prompts, seeds))
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def _complete(self, prompt: list[int], sampling: Sampling, seed: int) -> Generated:
        reply = self._server.post(
            "v1/completions",
            model=self._name,
            prompt=prompt,
            max_tokens=sampling.token_limit(prompt),
            temperature=sampling.temperature,
            top_p=sampling.top_p,
            seed=seed,
            stop_token_ids=sampling.end_ids,
            return_token_ids=True,
            **_PLAIN_SAMPLING,
        )
        choice = reply["choices"][0]
        ending = choice.get("finish_reason")
        if choice.get("token_ids") is None or ending not in ("stop", "length"):
            raise InputError(f"The server at {self._url} gave no finished token ids ({ending}).")
        return Generated(choice["token_ids"], ending == "stop")


def _card_of(served: list[dict[str, Any]], checkpoint: str, served_name: str | None) -> dict[str, Any] | None:
    def is_wanted(card: dict[str, Any]) -> bool:
        if served_name:
            return bool(card["id"] == served_name)
        return Path(card.get("root") or card["id"]).resolve() == Path(checkpoint).resolve() or card["id"] == checkpoint

    return next(filter(is_wanted, served), None)
