"""One entry of `reward_funcs`."""

from dataclasses import dataclass
from functools import partial
from typing import Any


@dataclass(frozen=True)
class RewardEntry:
    """A reward with what a config or a trainer says about it. The function itself is never wrapped or changed.

    Attributes:
        function: Anything that TRL takes in `reward_funcs`.
        name: In a trainer, the name in TRL's logs.
        weight: None if the entry gives none.
        sources: The sources of data that it scores. None stands for all.
    """

    function: Any
    name: str
    weight: float | None = None
    sources: frozenset[str] | None = None

    def serves(self, source: str | None) -> bool:
        return self.sources is None or source in self.sources


def reward_name(reward: Any) -> str:
    while isinstance(reward, partial):
        reward = reward.func
    return str(getattr(reward, "__name__", type(reward).__name__))


def no_reward(completions: list[Any], **kwargs: Any) -> list[float]:
    """TRL needs a reward function, also where a method makes the rewards."""
    return [0.0] * len(completions)
