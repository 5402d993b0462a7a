"""An OpenAI-compatible chat endpoint, which is asked again after a failure until a deadline."""

import asyncio
import json
import logging
import os
import random
import re
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from email.utils import parsedate_to_datetime
from itertools import count
from typing import Any

import openai

from .._utils.background import in_background
from .._utils.errors import InputError, printable, require_positive
from .._utils.secrets import SHORTEST_SECRET, redact
from .client import async_openai_client
from .local_model import Request
from .replies import Reply

logger = logging.getLogger(__name__)

_LENGTH_LIMITS = ("max_tokens", "max_completion_tokens")
_FAULTS_OF_ONE_REQUEST = (400, 413, 422)
# These may pass by themselves, as may any status from 500 on.
_PASSING_FAULTS = (408, 409, 429)
_OVER_QUOTA = 429
_BAD_GATEWAY = 502
_RETRIES = 8
# The wait is in seconds, and doubles with each try.
_FIRST_WAIT = 0.5
_LONGEST_WAIT = 60.0
_NOTICEABLE_WAIT = 10.0


class NoReplyError(Exception):
    """A request got no usable reply. The message holds no API key.

    Attributes:
        status: The HTTP status, or None if there was no response.
        retry_after: The seconds that the server asked us to wait, if it did.
    """

    def __init__(self, message: str, status: int | None = None, retry_after: float | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.retry_after = retry_after

    @property
    def blames_server(self) -> bool:
        return self.status not in _FAULTS_OF_ONE_REQUEST

    @property
    def may_pass(self) -> bool:
        return self.status is None or self.status in _PASSING_FAULTS or self.status >= 500


@dataclass(kw_only=True)
class Endpoint:
    """A server with its model, and the limits on asking it.

    Attributes:
        request: Further fields of the request's body.
        timeout: The seconds for one try, until its last byte.
        deadline: The seconds for all tries of one request.
        max_retries: By default 8 after a failure, and any number after a reply that a quota is used up.
        max_failures: How many requests may fail before its user gives up.
    """

    base_url: str = field(repr=False)
    model: str
    api_key_env: str | None = None
    request: dict[str, Any] = field(default_factory=dict)
    max_concurrency: int = 4
    timeout: float = 600
    deadline: float = 3600
    max_retries: int | None = None
    max_failures: int = 8

    def __post_init__(self) -> None:
        if not str(self.base_url).startswith(("http://", "https://")):
            raise InputError("base_url must start with http:// or https://.")
        if not isinstance(self.request, dict) or {"model", "messages", "stream", "n"} & set(self.request):
            raise InputError("request must be a mapping, without model, messages, stream or n.")
        require_positive(int, max_concurrency=self.max_concurrency, max_failures=self.max_failures)
        require_positive(int, or_zero=True, max_retries=self.max_retries or 0)
        require_positive(float, timeout=self.timeout, deadline=self.deadline)
        self._client: openai.AsyncOpenAI | None = None
        self._is_closing = threading.Event()

    @property
    def default_name(self) -> str:
        return str(self.model)

    @property
    def settings(self) -> dict[str, Any]:
        """What the replies depend on. The address may change, and a length limit may be raised for cut-off replies."""
        return {"model": self.model} | {key: value for key, value in self.request.items() if key not in _LENGTH_LIMITS}

    def prepare(self) -> None:
        self._client = async_openai_client(self.base_url, self._key(), self.timeout)

    def stop_retrying(self) -> None:
        """A try that is under way may still finish, but no request waits for another."""
        self._is_closing.set()

    def ask(self, request: Request) -> Reply:
        messages = [{"role": "user", "content": request.prompt}] if isinstance(request.prompt, str) else request.prompt
        future = in_background(self.chat(messages, time.monotonic() + self.deadline))
        try:
            return future.result()[0]
        finally:
            # After Ctrl-C, the request must not go on in the background.
            future.cancel()

    async def chat(self, messages: Sequence[Mapping[str, Any]], end: float) -> tuple[Reply, int]:
        """The reply, and the tokens that the server counted. `end` is the deadline, by `time.monotonic`."""
        retries_left = _RETRIES if self.max_retries is None else self.max_retries
        for tries in count():
            try:
                return await self._try(messages, min(self.timeout, end - time.monotonic()))
            except NoReplyError as error:
                if error.status != _OVER_QUOTA or self.max_retries is not None:
                    retries_left -= 1
                if retries_left < 0 or not error.may_pass:
                    raise
                # The jitter keeps the ranks' requests from coming back all at once.
                jitter = random.SystemRandom().uniform(0.75, 1)
                backoff = jitter * min(_FIRST_WAIT * 2 ** min(tries, 10), _LONGEST_WAIT)
                await self._wait(error.retry_after or backoff, end, error)
        raise AssertionError

    async def _wait(self, seconds: float, end: float, error: NoReplyError) -> None:
        until = time.monotonic() + seconds
        if until >= end:
            raise NoReplyError(f"{error} No further try fits in the deadline of {self.deadline:g} s.", error.status)
        if seconds > _NOTICEABLE_WAIT:
            logger.warning("Waiting %.0f s to ask %s again. %s", seconds, printable(str(self.model)), error)
        while time.monotonic() < until:
            if self._is_closing.is_set():
                raise error
            await asyncio.sleep(min(until - time.monotonic(), 0.5))

    async def _try(self, messages: Sequence[Mapping[str, Any]], seconds: float) -> tuple[Reply, int]:
        assert self._client is not None
        try:
            # The client's own time-out starts again at each byte, and a gateway may send spaces without end.
            async with asyncio.timeout(seconds):
                response = await self._client.chat.completions.with_raw_response.create(
                    model=self.model, messages=messages, extra_body=self.request
                )
        except TimeoutError:
            raise NoReplyError("The request timed out.") from None
        except openai.APIStatusError as error:
            raise self._refusal(
                error.status_code, _error_in(error.body) or error.body, error.response.headers
            ) from None
        except openai.APIError as error:
            raise NoReplyError(self._brief(f"{error} {error.__cause__ or ''}")) from None
        try:
            body = json.loads(response.text)
            # Some gateways send an error inside an HTTP 200. It counts as the status that it names.
            fault = _error_in(body)
            if fault:
                code = str(fault.get("code")) if isinstance(fault, dict) else ""
                status = int(code) if re.fullmatch(r"[45]\d\d", code) else _BAD_GATEWAY
                raise self._refusal(status, fault, response.headers)
            return self._reply(body), _tokens_in(body)
        except (ValueError, LookupError, TypeError, AttributeError):
            raise NoReplyError(self._brief(f"The reply is malformed: {response.text}"), status=200) from None

    def _refusal(self, status: int, cause: object, headers: Mapping[str, str]) -> NoReplyError:
        return NoReplyError(self._brief(f"HTTP {status}: {cause}"), status, _retry_after(headers))

    def _reply(self, body: dict[str, Any]) -> Reply:
        choice = body["choices"][0]
        message = choice.get("message")
        # A reply that was filtered before it began has no message.
        if message is None and choice.get("finish_reason") not in (None, "stop"):
            message = {}
        if not isinstance(message, dict):
            raise TypeError
        content = message.get("content")
        reasoning = message.get("reasoning_content") or message.get("reasoning")
        if isinstance(content, list):
            content = "".join(part["text"] for part in content if part.get("type") == "text")
        return Reply(
            text=self._safe(content or ""),
            reasoning=self._safe(reasoning or ""),
            refusal=self._safe(message.get("refusal") or ""),
            finish_reason=self._safe(choice.get("finish_reason") or "") or None,
            model=self._safe(body.get("model") or "") or None,
        )

    def _key(self) -> str:
        if self.api_key_env is None:
            return ""
        # The message must not show the value, since that may be the key itself.
        if not re.fullmatch(r"[A-Z_][A-Z0-9_]*", str(self.api_key_env)):
            raise InputError("api_key_env must be the name of an environment variable, in capitals, and not the key.")
        key = os.environ.get(self.api_key_env, "").strip()
        if not re.fullmatch(r"[!-~]+", key):
            raise InputError(f"The environment variable {self.api_key_env} is not set to a key.")
        return key

    def _safe(self, text: str) -> str:
        """The text without the key, which servers echo in errors, and without any half of a surrogate pair."""
        text = text.encode(errors="replace").decode()
        key = self._key()
        return text.replace(key, "[key]") if len(key) >= SHORTEST_SECRET else text

    def _brief(self, text: str) -> str:
        return printable(" ".join(redact(self._safe(text), self.base_url).split())[:300])


def _retry_after(headers: Mapping[str, str]) -> float | None:
    """The seconds to wait. The standard header holds seconds or a date, and OpenAI adds one in milliseconds."""
    with suppress(KeyError, ValueError):
        return max(float(headers["retry-after-ms"]) / 1000, 0)
    with suppress(KeyError, ValueError):
        return max(float(headers["retry-after"]), 0)
    with suppress(KeyError, ValueError):
        return max(parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time(), 0)
    return None


def _tokens_in(body: dict[str, Any]) -> int:
    match body:
        case {"usage": {"total_tokens": int(total)}}:
            return total
        case {"usage": {"prompt_tokens": int(read), "completion_tokens": int(written)}}:
            return read + written
    return 0


def _error_in(body: object) -> Any:
    """The error in a reply's body, if any.

    OpenRouter sends one beside the choices, or in a choice whose provider failed part of the way through.
    """
    match body:
        case {"error": error} | {"choices": [{"error": error}, *_]} if error:
            return error
        case {"choices": [{"finish_reason": "error"}, *_]}:
            return "the provider failed before the reply was whole"
    return None
