"""What a reward function says of itself. A user's function may set `reward_role` and `answer_kind` too."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, TypeVar

from .._utils.errors import require_known
from ..rollouts.scoring import CORRECTNESS, PROCESS, Roles, role_by_name

F = TypeVar("F")
SOURCES = "_sources"  # the attribute in which an entry's `sources` are left


def described(**attributes: str) -> Callable[[F], F]:
    def describe(function: F) -> F:
        vars(function).update(attributes)
        return function

    return describe


def attribute_of(reward: Any, name: str) -> Any:
    """Also of a function that a `partial` holds. None if there is none."""
    value = getattr(reward, name, None)
    return attribute_of(reward.func, name) if value is None and isinstance(reward, partial) else value


def roles_of(rewards: Iterable[Any], names: Iterable[str]) -> Roles:
    roles = {n: attribute_of(r, "reward_role") or role_by_name(n) for r, n in zip(rewards, names, strict=False)}
    for name, role in roles.items():
        require_known(f"reward_role of {name}:", role or "other", (CORRECTNESS, PROCESS, "shaped", "other"))
    return {name: role for name, role in roles.items() if role}


def answer_kind(reward_funcs: Iterable[Any]) -> str:
    """How these rewards read answers: "choices", "math", or "auto" if they do both or neither."""
    kinds = {attribute_of(r, "answer_kind") or answer_kind(attribute_of(r, "base_rewards") or ()) for r in reward_funcs}
    kinds.discard("auto")
    return str(kinds.pop()) if len(kinds) == 1 else "auto"
