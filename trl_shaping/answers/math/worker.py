"""The process in which math-verify runs. A request is a name and its answers.

"load" parses and evaluates one answer, so that a hang can be blamed on that answer.
"""

import contextlib
import logging
import sys
from collections.abc import Callable
from typing import Any

from ..._utils.limited_process import serve
from .comparison import are_equal, parsed
from .fingerprints import fingerprints


def _load(answer: str) -> bool:
    return bool(parsed(answer))


_REQUESTS: dict[str, Callable[..., Any]] = {"load": _load, "compare": are_equal, "fingerprints": fingerprints}


def _reply(name: str, *answers: str) -> object:
    try:
        return _REQUESTS[name](*answers)
    except MemoryError:
        raise
    except Exception:
        # sympy raises many kinds on nonsense, which equals nothing and has no fingerprint.
        return False


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    with contextlib.redirect_stdout(sys.stderr):
        # The parser builds its tables on first use, and that time must not count against an answer.
        are_equal("x+1", r"\frac{1}{2}")
    serve(_reply)
