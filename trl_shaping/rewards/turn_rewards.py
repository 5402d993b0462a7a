"""Paying an agent's tool calls."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

_turn: ContextVar[int | None] = ContextVar("turn", default=None)


class TurnRewards(list[float]):
    """An episode's reward for each turn. A tool calls `add`, and a reward function returns the list.

    A turn may make several calls, and a failed call never reaches the tool. So a plain list with a number for each call
    would pay the wrong turns.

    Examples:
        >>> self.rewards = TurnRewards()  # in the environment's reset
        >>> self.rewards.add(0.25)  # in a tool
        >>> [environment.rewards for environment in environments]  # what the reward function returns
    """

    def add(self, reward: float) -> None:
        """Adds to the turn that called the running tool. Outside a tool, it adds to the list's last entry."""
        turn = _turn.get()
        if turn is None:
            turn = max(len(self) - 1, 0)
        self.extend([0.0] * (turn + 1 - len(self)))
        self[turn] += reward


@contextmanager
def counting_turns(generate_turn: Callable[..., Any]) -> Iterator[Callable[..., Any]]:
    """For a loop that runs the tools of all episodes, and then has all of them write their next turn.

    Yields:
        What the loop must call in place of `generate_turn`.
    """

    def counted(*args: object, **kwargs: object) -> Any:
        _turn.set((_turn.get() or 0) + 1)
        return generate_turn(*args, **kwargs)

    outside = _turn.set(0)
    try:
        yield counted
    finally:
        _turn.reset(outside)
