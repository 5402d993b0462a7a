"""Running work on a model's text under limits of time and memory.

A time-out by signal needs the main thread and cannot stop C code. `multiprocessing` would import the user's script
again, or fork a process that holds a GPU. So the worker is a plain subprocess that can be killed. It answers each line
of JSON, a list of texts, with a line of JSON.
"""

import contextlib
import json
import math
import os
import queue
import signal
import subprocess
import sys
import tempfile
import threading
import weakref
from collections.abc import Callable
from typing import IO, Any

# Imports from a cluster's shared file system can take minutes.
_START_TIMEOUT = 300.0


class WorkerDiedError(RuntimeError):
    pass


class LimitedProcess:
    """One worker. It is not thread-safe, and of no further use once `ask` has returned None or raised.

    Args:
        module: A module that calls `serve` when it is run.
    """

    def __init__(self, module: str, timeout: float, memory_bytes: int) -> None:
        self._timeout = timeout
        self._owner = os.getpid()
        self._replies: queue.SimpleQueue[str] = queue.SimpleQueue()
        with tempfile.TemporaryFile() as errors:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", module, str(timeout), str(memory_bytes)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
                text=True,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
                # Ctrl-C in a notebook must not reach the worker, or it would count as a failed answer.
                start_new_session=True,
            )
            self.stop = weakref.finalize(self, _stop, self._process, self._owner)
            threading.Thread(target=_forward, args=(self._process.stdout, self._replies), daemon=True).start()
            with contextlib.suppress(WorkerDiedError):
                if self._reply(_START_TIMEOUT):
                    return
            errors.seek(0)
            raise WorkerDiedError(f"The process {module} did not start:\n{errors.read().decode(errors='replace')}")

    @property
    def is_usable(self) -> bool:
        return os.getpid() == self._owner and self._process.poll() is None

    def ask(self, *request: str) -> Any:
        """The worker's reply, or None if it ran out of time or memory."""
        with contextlib.suppress(BrokenPipeError):
            print(json.dumps(request), file=self._process.stdin, flush=True)
        return self._reply(self._timeout)

    def _reply(self, timeout: float) -> Any:
        reply = None
        try:
            with contextlib.suppress(queue.Empty):
                line = self._replies.get(timeout=timeout)
                if not line.endswith("\n"):
                    raise WorkerDiedError
                reply = json.loads(line)
        finally:
            # The worker is stopped after an interrupt too, or its late reply would answer the next request.
            if reply is None:
                self.stop()
        return reply


def serve(answer: Callable[..., object]) -> None:
    """Answers requests inside the worker. The reply is null if a request ran out of memory."""
    timeout = float(sys.argv[1])
    memory_bytes = int(sys.argv[2])
    replies = sys.stdout
    sys.stdout = sys.stderr
    # Windows and macOS cannot limit the memory, so they have only the time limit.
    with contextlib.suppress(ImportError, ValueError, OSError):
        import resource

        resource.setrlimit(resource.RLIMIT_AS, (memory_bytes, memory_bytes))
    print("true", file=replies, flush=True)
    for line in sys.stdin:
        _set_alarm(math.ceil(timeout) + 1)
        try:
            reply = answer(*json.loads(line))
        except MemoryError:
            reply = None
        _set_alarm(0)
        print(json.dumps(reply), file=replies, flush=True)


def _set_alarm(seconds: int) -> None:
    """SIGALRM's default action ends the process even inside C code, so a hung worker cannot outlive a killed run."""
    if hasattr(signal, "alarm"):
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(seconds)


def _forward(stream: IO[str], replies: queue.SimpleQueue[str]) -> None:
    with stream:
        for line in stream:
            replies.put(line)
    replies.put("")


def _stop(process: subprocess.Popen[str], owner: int) -> None:
    # A forked child must not stop its parent's worker.
    if os.getpid() != owner:
        return
    process.kill()
    process.wait()
    if process.stdin is not None:
        with contextlib.suppress(BrokenPipeError):
            process.stdin.close()
