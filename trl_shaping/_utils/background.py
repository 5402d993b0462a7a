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
    """Starts it at once. Cancelling the future cancels it, and it never keeps the process from ending."""
    return asyncio.run_coroutine_threadsafe(coroutine, _event_loop(os.getpid()))


def in_own_thread(function: Callable[[], T]) -> Future[T]:
    """Unlike a pool's threads, it never queues behind others, and the process does not wait for it as it ends."""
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
    """One that lasts, since a client is tied to the loop that it first ran in. A fork needs its own."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop
