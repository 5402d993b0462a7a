"""What the rewards that wrap other rewards share."""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from ..answers.transcript import Text

RewardFunc = Callable[..., Sequence[float | None]]


def reward_name(reward: Any) -> str:
    return str(getattr(getattr(reward, "func", reward), "__name__", type(reward).__name__))


def is_plain_function(reward: object) -> bool:
    """Not a model or a coroutine, which only a trainer knows how to run."""
    if not callable(reward) or isinstance(reward, torch.nn.Module):
        return False
    return not any(map(inspect.iscoroutinefunction, (reward, type(reward).__call__)))


def scores_of(
    reward: RewardFunc, prompts: Sequence[Text], completions: Sequence[Text], kwargs: Mapping[str, Any]
) -> list[float | None]:
    scores = reward(prompts=prompts, completions=completions, **kwargs)
    if len(scores) != len(completions):
        raise ValueError(f"'{reward_name(reward)}' returned {len(scores)} rewards for {len(completions)} completions.")
    return [None if score is None or math.isnan(score) else float(score) for score in scores]


def calling_trainer(kwargs: Mapping[str, Any]) -> Any:
    """TRL does not pass the trainer, but the logging function that it passes is a method of it."""
    trainer = getattr(kwargs.get("log_metric"), "__self__", None)
    return trainer if hasattr(trainer, "num_generations_eval") else None
