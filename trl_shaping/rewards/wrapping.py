"""Calling a user's reward function, and checking what it returns."""

import inspect
import math
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from functools import partial
from itertools import compress
from typing import Any, Self

import torch
import wrapt

from .._utils.errors import InputError
from ..answers.transcript import Text
from .attributes import SOURCES, attribute_of
from .inputs import EXACT_TEXT

RewardFunc = Callable[..., Sequence[float | None]]


class TurnScores(float):
    """The sum of a rollout's rewards for its turns, which keeps them in `turns`. None counts as 0."""

    turns: list[float]

    def __new__(cls, scores: Iterable[Any]) -> Self:
        turns = [0.0 if score is None or math.isnan(score) else float(score) for score in scores]
        total = super().__new__(cls, sum(turns))
        total.turns = turns
        return total

    def __reduce__(self) -> tuple[Any, ...]:
        return TurnScores, (self.turns,)


def reward_name(reward: Any) -> str:
    return str(getattr(getattr(reward, "func", reward), "__name__", type(reward).__name__))


def is_plain_function(reward: object) -> bool:
    """Not a model or a coroutine, which only a trainer knows how to run."""
    if not callable(reward) or isinstance(reward, torch.nn.Module):
        return False
    while isinstance(reward, partial):
        reward = reward.func
    return not any(map(inspect.iscoroutinefunction, (reward, type(reward).__call__)))


def scores_of(
    reward: RewardFunc, prompts: Sequence[Text], completions: Sequence[Text], kwargs: Mapping[str, Any]
) -> list[float | None]:
    scores = reward(prompts=prompts, completions=completions, **kwargs)
    return checked_scores(reward_name(reward), scores, len(completions))


def checked_scores(name: str, result: Any, count: int) -> list[float | None]:
    """What a reward function returned, as one float or None for each completion."""
    wanted = f"The reward function '{name}' must return a list with a number or None for each of {count} completions"
    if (
        isinstance(result, str | bytes | Mapping | Set)
        or not isinstance(result, Iterable)
        or getattr(result, "ndim", 1) == 0
    ):
        raise InputError(f"{wanted}, but returned {result!r:.100}.")
    scores: list[float | None] = []
    for given in result:
        score: Any = given.turns if isinstance(given, TurnScores) else given
        is_list = isinstance(score, list | tuple) or (getattr(score, "ndim", 0) == 1 and len(score) != 1)
        if not all(map(_is_score, score if is_list else [score])):
            raise InputError(f"{wanted}, or a list of numbers for its turns, but its list holds {score!r:.100}.")
        scores.append(TurnScores(score) if is_list else None if score is None or math.isnan(score) else float(score))
    if len(scores) != count:
        raise InputError(f"The reward function '{name}' returned {len(scores)} rewards for {count} completions.")
    return scores


def _is_score(score: Any) -> bool:
    is_number = hasattr(score, "__float__") and not isinstance(score, str)
    return score is None or (is_number and math.prod(getattr(score, "shape", ())) == 1)


def with_checked_scores(reward: Any, name: str) -> Any:
    """A stand-in for the reward that keeps it to its sources and checks what it returns, naming it in an error."""
    if isinstance(reward, torch.nn.Module):
        return reward
    return (_Checked if is_plain_function(reward) else _CheckedAsync)(reward, name)


class _Checked(wrapt.ObjectProxy):
    """Attributes, equality and `isinstance` are the reward's own, so a callback can still reach it."""

    def __init__(self, reward: Any, name: str) -> None:
        super().__init__(reward)
        self._self_name = name

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        rollouts = kwargs.get(EXACT_TEXT) or ()
        if rollouts and self._self_name in (rollouts[0].group_scores or ()):
            return self._checked([rollout.group_scores[self._self_name] for rollout in rollouts], kwargs)
        rows, chosen = self._of_its_sources(kwargs)
        return self._spread(self.__wrapped__(*args, **chosen) if rows is None or any(rows) else [], rows, chosen)

    def _of_its_sources(self, kwargs: dict[str, Any]) -> tuple[list[bool] | None, dict[str, Any]]:
        """Which rollouts the reward sees, or None for all, and its arguments for them."""
        sources = attribute_of(self.__wrapped__, SOURCES)
        if sources is None or EXACT_TEXT not in kwargs:
            return None, kwargs
        rows = [rollout.source in sources for rollout in kwargs[EXACT_TEXT]]
        is_column = {name: isinstance(value, list) and len(value) == len(rows) for name, value in kwargs.items()}
        return rows, {name: list(compress(value, rows)) if is_column[name] else value for name, value in kwargs.items()}

    def _spread(self, result: Any, rows: list[bool] | None, chosen: Mapping[str, Any]) -> Any:
        if rows is None:
            return self._checked(result, chosen)
        scores = iter(self._checked(result, chosen))
        return [next(scores) if is_seen else None for is_seen in rows]

    def _checked(self, result: Any, kwargs: Mapping[str, Any]) -> Any:
        if "completions" not in kwargs:
            return result
        scores = checked_scores(self._self_name, result, len(kwargs["completions"]))
        for score, rollout in zip(scores, kwargs.get(EXACT_TEXT) or (), strict=False):
            if isinstance(score, TurnScores) and rollout.turn_scores is not None:
                if len(score.turns) > rollout.turn_count:
                    raise InputError(
                        f"The reward function '{self._self_name}' returned {len(score.turns)} rewards for a rollout "
                        f"of {rollout.turn_count} turn(s)."
                    )
                rollout.turn_scores[self._self_name] = score.turns
        return [None if score is None else float(score) for score in scores]

    def __reduce_ex__(self, protocol: Any) -> Any:
        return type(self), (self.__wrapped__, self._self_name)


class _CheckedAsync(_Checked):
    async def __call__(self, *args: Any, **kwargs: Any) -> Any:
        rows, chosen = self._of_its_sources(kwargs)
        return self._spread(await self.__wrapped__(*args, **chosen) if rows is None or any(rows) else [], rows, chosen)
