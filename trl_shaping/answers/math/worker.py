"""The process in which math-verify runs. It answers each JSON line, a request's name and its answers, with a JSON line.

"load" parses and evaluates one answer, so that a hang can be blamed on that answer. The reply is null if the request
ran out of memory.
"""

import contextlib
import json
import logging
import math
import signal
import sys
from collections.abc import Callable
from typing import Any

from .comparison import are_equal, parsed
from .fingerprints import fingerprints


def _load(answer: str) -> bool:
    return bool(parsed(answer))


_REQUESTS: dict[str, Callable[..., Any]] = {"load": _load, "compare": are_equal, "fingerprints": fingerprints}


def _set_alarm(seconds: int) -> None:
    """SIGALRM's default action ends the process even inside C code, so a hung worker cannot outlive a killed run."""
    if hasattr(signal, "alarm"):
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(seconds)


def main(timeout: float, memory_bytes: int) -> None:
    replies, sys.stdout = sys.stdout, sys.stderr
    logging.disable(logging.WARNING)
    are_equal("x+1", r"\frac{1}{2}")  # the parser builds its tables on first use, which is no answer's fault
    with contextlib.suppress(ImportError, ValueError, OSError):  # Windows and macOS have only the time limit
        import resource

        resource.setrlimit(resource.RLIMIT_AS, (memory_bytes, memory_bytes))
    print("true", file=replies, flush=True)
    for line in sys.stdin:
        name, *answers = json.loads(line)
        _set_alarm(math.ceil(timeout) + 1)
        try:
            reply = _REQUESTS[name](*answers)
        except MemoryError:
            reply = None
        except Exception:  # sympy raises many kinds on nonsense, which equals nothing and has no fingerprint
            reply = False
        _set_alarm(0)
        print(json.dumps(reply), file=replies, flush=True)


if __name__ == "__main__":
    main(float(sys.argv[1]), int(sys.argv[2]))
