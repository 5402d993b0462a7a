"""An OpenAI-compatible chat endpoint. The `openai` client backs off on 429, 5xx and time-outs."""

import json
import os
import re
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import openai

from .._utils.errors import InputError, printable, require_positive
from .._utils.secrets import SHORTEST_SECRET, blot_out
from .client import openai_client
from .local_model import Request
from .replies import Reply

_LENGTH_LIMITS = ("max_tokens", "max_completion_tokens")
_FAULTS_OF_ONE_REQUEST = (400, 413, 422)
_BAD_GATEWAY = 502


class NoReplyError(Exception):
    """Its message holds no key."""

    def __init__(self, message: str, blames_server: bool = True) -> None:
        super().__init__(message)
        self.blames_server = blames_server


@dataclass(kw_only=True)
class Endpoint:
    """`request` holds further fields of the request's body. After `max_failures` in a row, it is not asked again."""

    base_url: str = field(repr=False)
    model: str
    api_key_env: str | None = None
    request: dict[str, Any] = field(default_factory=dict)
    max_concurrency: int = 4
    timeout: float = 600
    max_retries: int = 8
    max_failures: int = 8

    def __post_init__(self) -> None:
        if not str(self.base_url).startswith(("http://", "https://")):
            raise InputError("base_url must start with http:// or https://.")
        if not isinstance(self.request, dict) or {"model", "messages", "stream", "n"} & set(self.request):
            raise InputError("request must be a mapping, without model, messages, stream or n.")
        require_positive(int, max_concurrency=self.max_concurrency, max_failures=self.max_failures)
        require_positive(int, or_zero=True, max_retries=self.max_retries)
        require_positive(float, timeout=self.timeout)
        self._client: openai.OpenAI | None = None

    @property
    def default_name(self) -> str:
        return str(self.model)

    @property
    def settings(self) -> dict[str, Any]:
        """What the replies depend on. The address may change, and a length limit may be raised for cut-off replies."""
        return {"model": self.model} | {key: value for key, value in self.request.items() if key not in _LENGTH_LIMITS}

    def prepare(self) -> None:
        self._client = openai_client(self.base_url, self._key(), self.timeout, self.max_retries, [_unmask_error])

    def ask(self, request: Request) -> Reply:
        assert self._client is not None
        messages: Any = (
            [{"role": "user", "content": request.prompt}] if isinstance(request.prompt, str) else request.prompt
        )
        try:
            body = self._client.chat.completions.with_raw_response.create(
                model=self.model, messages=messages, extra_body=self.request
            ).text
        except openai.APIError as error:
            status = getattr(error, "status_code", None)
            cause = (
                f"HTTP {status}: {_error_in(error.body) or error.body}"
                if status
                else f"{error} {error.__cause__ or ''}"
            )
            raise NoReplyError(self._brief(cause), status not in _FAULTS_OF_ONE_REQUEST) from None
        try:
            return self._reply(json.loads(body))
        except (ValueError, LookupError, TypeError, AttributeError):
            raise NoReplyError(self._brief(f"The reply is malformed: {body}")) from None

    def _reply(self, body: dict[str, Any]) -> Reply:
        choice = body["choices"][0]
        message = choice.get("message")
        if message is None and choice.get("finish_reason") not in (None, "stop"):  # filtered before it began
            message = {}
        if not isinstance(message, dict):
            raise TypeError
        content, reasoning = message.get("content"), message.get("reasoning_content") or message.get("reasoning")
        if isinstance(content, list):
            content = "".join(part["text"] for part in content if part.get("type") == "text")
        parts = (content, reasoning, message.get("refusal"), choice.get("finish_reason"), body.get("model"))
        text, reasoning, refusal, ending, model = (self._safe(part or "") for part in parts)
        return Reply(text, reasoning, refusal, ending or None, model or None)

    def _key(self) -> str:
        if self.api_key_env is None:
            return ""
        if not re.fullmatch(r"[A-Z_][A-Z0-9_]*", str(self.api_key_env)):  # not shown, since it may be the key itself
            raise InputError("api_key_env must be the name of an environment variable, in capitals, and not the key.")
        key = os.environ.get(self.api_key_env, "").strip()
        if not re.fullmatch(r"[!-~]+", key):
            raise InputError(f"The environment variable {self.api_key_env} is not set to a key.")
        return key

    def _safe(self, text: str) -> str:
        """Without the key, which servers echo in errors, and without half a character, which UTF-8 cannot hold."""
        text, key = text.encode(errors="replace").decode(), self._key()
        return text.replace(key, "[key]") if len(key) >= SHORTEST_SECRET else text

    def _brief(self, text: str) -> str:
        return printable(" ".join(blot_out(self._safe(text), self.base_url).split())[:300])


def _unmask_error(response: Any) -> None:
    """Gives an error inside an HTTP 200 its own status, so that the client retries or reports it like any other."""
    if response.status_code != 200:
        return
    with suppress(ValueError):  # not JSON, which is reported as malformed
        if error := _error_in(json.loads(response.read())):
            code = str(error.get("code")) if isinstance(error, dict) else ""
            response.status_code = int(code) if re.fullmatch(r"[45]\d\d", code) else _BAD_GATEWAY


def _error_in(body: Any) -> Any:
    """OpenRouter sends one beside the choices, or in a choice whose provider failed part of the way through."""
    match body:
        case {"error": error} | {"choices": [{"error": error}, *_]} if error:
            return error
        case {"choices": [{"finish_reason": "error"}, *_]}:
            return "the provider failed before the reply was whole"
    return None
