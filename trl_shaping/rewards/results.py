"""Checking what a reward function returns."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from typing import Any

from .._utils.errors import InputError
from ..answers.transcript import Text
from .entries import reward_name

RewardFunc = Callable[..., Sequence[float | None]]
# A list has a number for each turn.
Score = float | list[float] | None


def checked_scores(name: str, result: Any, count: int) -> list[Score]:
    """What a reward function returned, as a score for each completion. NaN is None, and in a list both count as 0."""
    wanted = f"The reward function '{name}' must return a list with a number or None for each of {count} completions"
    is_sequence = isinstance(result, Iterable) and not isinstance(result, str | bytes | Mapping | Set)
    if not is_sequence or getattr(result, "ndim", 1) == 0:
        raise InputError(f"{wanted}, but returned {result!r:.100}.")
    scores: list[Score] = []
    for given in result:
        is_by_turn = isinstance(given, list | tuple) or getattr(given, "ndim", 0) == 1
        values = list(given) if is_by_turn else [given]
        if not all(map(_is_number_or_none, values)):
            raise InputError(f"{wanted}, or a list of numbers for its turns, but its list holds {given!r:.100}.")
        numbers = list(map(_number, values))
        if any(number is not None and math.isinf(number) for number in numbers):
            raise InputError(f"The reward function '{name}' returned an infinite reward. Return a number or None.")
        scores.append([number or 0.0 for number in numbers] if is_by_turn else numbers[0])
    if len(scores) != count:
        raise InputError(f"The reward function '{name}' returned {len(scores)} rewards for {count} completions.")
    return scores


def totals(scores: Iterable[Score]) -> list[float | None]:
    """One number or None for each completion, which is what TRL takes."""
    return [float(sum(score)) if isinstance(score, list) else score for score in scores]


def scores_of(
    reward: RewardFunc, prompts: Sequence[Text], completions: Sequence[Text], kwargs: Mapping[str, object]
) -> list[float | None]:
    """The totals of a function that another reward holds, such as a gate."""
    scores = reward(prompts=prompts, completions=completions, **kwargs)
    return totals(checked_scores(reward_name(reward), scores, len(completions)))


def _is_number_or_none(value: object) -> bool:
    is_number = hasattr(value, "__float__") and not isinstance(value, str)
    return value is None or (is_number and math.prod(getattr(value, "shape", ())) == 1)


def _number(value: Any) -> float | None:
    if value is None:
        return None
    number = float(value.item() if hasattr(value, "item") else value)
    return None if math.isnan(number) else number
