"""A client for an OpenAI-compatible server, which sends only what its caller names."""

import os
from collections.abc import Callable, Sequence
from typing import Any
from urllib.parse import parse_qsl, unquote, urlsplit

import openai

_CONNECT_TIMEOUT = 10


def openai_client(
    base_url: str,
    api_key: str | None,
    timeout: float,
    max_retries: int = openai.DEFAULT_MAX_RETRIES,
    response_hooks: Sequence[Callable[[Any], None]] = (),
) -> openai.OpenAI:
    """The URL's user part is sent as basic authentication, and its query with each request."""
    url = urlsplit(base_url)
    user_part, _, host = url.netloc.rpartition("@")
    user, _, password = user_part.partition(":")
    http_client = openai.DefaultHttpxClient(
        auth=(unquote(user), unquote(password)) if user_part else None, event_hooks={"response": list(response_hooks)}
    )
    # The client takes keys, headers and ids from these variables as it is built. They are meant for OpenAI's server.
    ambient = {name: os.environ.pop(name) for name in list(os.environ) if name.startswith("OPENAI_")}
    try:
        return openai.OpenAI(
            base_url=f"{url.scheme}://{host}{url.path}",
            default_query=dict(parse_qsl(url.query, keep_blank_values=True)),
            api_key=api_key or "none",
            timeout=openai.Timeout(timeout, connect=min(timeout, _CONNECT_TIMEOUT)),
            max_retries=max_retries,
            http_client=http_client,
        )
    finally:
        os.environ.update(ambient)
