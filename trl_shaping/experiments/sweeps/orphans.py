"""Ending a job whose sweep was killed, which no handler in the sweep itself can do."""

import os
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import psutil


class Owner(NamedTuple):
    host: str
    pid: int


def this_process() -> Owner:
    return Owner(socket.gethostname(), os.getpid())


def end_with(owner: Owner, tidy: Callable[[], None]) -> None:
    """Kills this process and its children once `owner` is gone. Ranks on other machines then fail with their group."""

    def watch() -> None:
        with suppress(psutil.NoSuchProcess):
            sweep = psutil.Process(owner.pid)
            while sweep.is_running() and sweep.status() != psutil.STATUS_ZOMBIE:
                time.sleep(0.2)
        try:
            tidy()
        finally:
            for process in (*psutil.Process().children(recursive=True), psutil.Process()):
                with suppress(psutil.NoSuchProcess):
                    process.kill()

    if owner.host == socket.gethostname():
        threading.Thread(target=watch, daemon=True).start()
