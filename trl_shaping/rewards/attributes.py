"""What a reward function says of itself. A user's function may set `reward_role` and `answer_kind` too."""

import inspect
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, TypeVar

import torch

from .._utils.errors import require_known
from ..rollouts.correctness import CORRECTNESS, ROLES, Roles, role_by_name
from .entries import RewardEntry, reward_name

F = TypeVar("F")


def described(**attributes: object) -> Callable[[F], F]:
    def describe(function: F) -> F:
        vars(function).update(attributes)
        return function

    return describe


def attribute_of(reward: object, name: str) -> Any:
    """The reward's attribute, or that of a function inside its `partial` or decorator. None if there is none."""
    while reward is not None:
        value = getattr(reward, name, None)
        if value is not None:
            return value
        reward = reward.func if isinstance(reward, partial) else getattr(reward, "__wrapped__", None)
    return None


def is_group_reward(reward: object) -> bool:
    return attribute_of(reward, "score_group") is not None


def is_plain_function(reward: object) -> bool:
    """Whether it is neither a model nor a coroutine function, which only a trainer knows how to run."""
    if not callable(reward) or isinstance(reward, torch.nn.Module):
        return False
    while isinstance(reward, partial):
        reward = reward.func
    return not any(map(inspect.iscoroutinefunction, (reward, type(reward).__call__)))


def roles_of(entries: Sequence[RewardEntry]) -> Roles:
    roles = {}
    for entry in entries:
        role = attribute_of(entry.function, "reward_role")
        role = role or role_by_name(entry.name) or role_by_name(reward_name(entry.function))
        if role:
            require_known(f"reward_role of {entry.name}:", role, ROLES)
            roles[entry.name] = role
    # A closed gate gives a value that says nothing of the answer. So a gated reward judges only if no other could.
    judges = [name for name, role in roles.items() if role == CORRECTNESS]
    ungated = {entry.name for entry in entries if entry.gate is None}
    for entry in entries:
        if entry.gate and (entry.name not in roles or (entry.name in judges and ungated.intersection(judges))):
            roles[entry.name] = "other"
    return roles


def answer_kind(reward_funcs: Iterable[object]) -> str:
    """How these rewards read answers: "choices", "math", or "auto" if they do both or neither."""
    kinds = set()
    for reward in reward_funcs:
        kinds.add(attribute_of(reward, "answer_kind") or answer_kind(attribute_of(reward, "base_rewards") or ()))
    kinds.discard("auto")
    return str(kinds.pop()) if len(kinds) == 1 else "auto"
