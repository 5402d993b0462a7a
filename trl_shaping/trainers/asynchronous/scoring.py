"""Calling the rewards in the async trainer, where several groups are scored at once."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext
from functools import partial
from typing import Any

from ..._utils.background import in_own_thread
from ...rewards.attributes import attribute_of, is_plain_function
from ...rewards.calling import RewardCalls, Totals
from ...rewards.entries import RewardEntry
from ...rollouts.record import Rollouts


class ConcurrentRewards:
    """A plain function gets one group at a time, as in TRL. A judge or an async function gets all that are waiting."""

    def __init__(self, entries: Sequence[RewardEntry], gates: Mapping[int, int]) -> None:
        self._entries = entries
        self._gates = gates
        self._locks: list[AbstractAsyncContextManager[None]] = [
            nullcontext() if attribute_of(entry.function, "is_thread_safe") else asyncio.Lock() for entry in entries
        ]

    def for_trl(self, batch: Rollouts) -> list[Callable[..., Awaitable[Totals]]]:
        """Functions for one group. TRL starts them all at once, so a gated one waits for its gate."""
        calls = RewardCalls(batch, self._entries, self._gates)
        is_done = [asyncio.Event() for _ in self._entries]

        async def call(place: int, /, **kwargs: object) -> Totals:
            if place in self._gates:
                await is_done[self._gates[place]].wait()
            if is_plain_function(self._entries[place].function):
                async with self._locks[place]:
                    totals = await asyncio.wrap_future(in_own_thread(partial(calls.call, place, **kwargs)))
            else:
                totals = await calls.call_async(place, **kwargs)
            is_done[place].set()
            return totals

        return [partial(call, place) for place in range(len(self._entries))]


class StartingQueue(asyncio.Queue[Any]):
    """TRL's queue of groups to score. It takes them one at a time, so `start` is called as each one arrives."""

    def __init__(self, maxsize: int, start: Callable[[Any], None]) -> None:
        super().__init__(maxsize)
        self._start = start

    def put_nowait(self, item: object) -> None:
        super().put_nowait(item)
        # None marks the end of the queue.
        if item is not None:
            self._start(item)
