"""Running the maths worker under time and memory limits.

math-verify's own time-out needs the main thread and cannot stop C code. `multiprocessing` would import the user's
script again, or fork a process that holds a GPU. So the worker is a plain subprocess that can be killed.
"""

import contextlib
import json
import os
import queue
import subprocess
import sys
import tempfile
import threading
import weakref
from typing import IO, Any

_START_TIMEOUT = 300.0  # imports from a cluster's shared file system can take minutes


class WorkerDiedError(RuntimeError):
    pass


class MathProcess:
    """One worker. It is not thread-safe, and of no further use once `ask` has returned None or raised."""

    def __init__(self, timeout: float, memory_bytes: int) -> None:
        self._timeout = timeout
        self._owner = os.getpid()
        self._replies: queue.SimpleQueue[str] = queue.SimpleQueue()
        with tempfile.TemporaryFile() as errors:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", f"{__package__}.worker", str(timeout), str(memory_bytes)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
                text=True,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
                start_new_session=True,  # interrupting a notebook cell must not count as a failed answer
            )
            self.stop = weakref.finalize(self, _stop, self._process, self._owner)
            threading.Thread(target=_forward, args=(self._process.stdout, self._replies), daemon=True).start()
            with contextlib.suppress(WorkerDiedError):
                if self._reply(_START_TIMEOUT):
                    return
            errors.seek(0)
            raise WorkerDiedError(f"The maths grader did not start:\n{errors.read().decode(errors='replace')}")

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
            if reply is None:  # after an interrupt too, or a late reply would be taken for the next request's
                self.stop()
        return reply


def _forward(stream: IO[str], replies: queue.SimpleQueue[str]) -> None:
    with stream:
        for line in stream:
            replies.put(line)
    replies.put("")


def _stop(process: subprocess.Popen[str], owner: int) -> None:
    if os.getpid() != owner:  # a forked child leaves its parent's worker alone
        return
    process.kill()
    process.wait()
    if process.stdin is not None:
        with contextlib.suppress(BrokenPipeError):
            process.stdin.close()
