"""Running work beside plain code, also in a notebook, whose own thread already runs an event loop."""

import asyncio
import os
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from functools import cache
from typing import Any, TypeVar

T = TypeVar("T")


def in_background(coroutine: Coroutine[Any, Any, T]) -> Future[T]:
    """Starts the coroutine at once. Cancelling the future cancels it, and it never keeps the process alive."""
    return asyncio.run_coroutine_threadsafe(coroutine, _event_loop(os.getpid()))


def in_own_thread(function: Callable[[], T]) -> Future[T]:
    """Runs the function in a new thread.

    A pool would queue it behind other calls, and would make the process wait for it at exit.
    """
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


@cache
def _event_loop(process: int) -> asyncio.AbstractEventLoop:
    """The process's one loop. A client is tied to the loop that it first ran in, and a fork needs its own."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop
