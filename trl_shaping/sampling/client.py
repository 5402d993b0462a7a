"""A client for an OpenAI-compatible server, which sends only what its caller names."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import parse_qsl, unquote, urlsplit

import openai

_CONNECT_TIMEOUT = 10


def openai_client(base_url: str, api_key: str | None, timeout: float) -> openai.OpenAI:
    with _options(base_url, api_key, timeout) as (options, auth):
        return openai.OpenAI(**options, http_client=openai.DefaultHttpxClient(auth=auth))


def async_openai_client(base_url: str, api_key: str | None, timeout: float) -> openai.AsyncOpenAI:
    """A client that makes one try, and leaves the retries to its caller."""
    with _options(base_url, api_key, timeout) as (options, auth):
        return openai.AsyncOpenAI(**options, max_retries=0, http_client=openai.DefaultAsyncHttpxClient(auth=auth))


@contextmanager
def _options(
    base_url: str, api_key: str | None, timeout: float
) -> Iterator[tuple[dict[str, Any], tuple[str, str] | None]]:
    """The URL's user part is sent as basic authentication, and its query with each request."""
    url = urlsplit(base_url)
    user_part, _, host = url.netloc.rpartition("@")
    user, _, password = user_part.partition(":")
    options = {
        "base_url": f"{url.scheme}://{host}{url.path}",
        "default_query": dict(parse_qsl(url.query, keep_blank_values=True)),
        "api_key": api_key or "none",
        "timeout": openai.Timeout(timeout, connect=min(timeout, _CONNECT_TIMEOUT)),
    }
    # A client takes keys, headers and ids from these variables as it is built. They are meant for OpenAI's server.
    ambient = {name: os.environ.pop(name) for name in list(os.environ) if name.startswith("OPENAI_")}
    try:
        yield options, (unquote(user), unquote(password)) if user_part else None
    finally:
        os.environ.update(ambient)
