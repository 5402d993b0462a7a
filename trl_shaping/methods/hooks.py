"""Calling one hook of a method, and holding its result to the rules that all methods share."""

from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import Tensor

from .base import ShapingMethod, Tokens
from .groups import Groups

HOOKS = (
    *("shape_rewards", "rollouts_to_keep", "compute_advantages"),
    *("shape_advantages", "turn_advantages", "token_advantages"),
)
Signals = TypeVar("Signals", Groups, Tokens)


def overrides(method: ShapingMethod, hook: str) -> bool:
    return hook in vars(method) or getattr(type(method), hook) is not getattr(ShapingMethod, hook)


def name_of(owner: object) -> str:
    return type(owner).__name__


def run_hook(owner: object, hook: str, groups: Groups, *so_far: Tensor) -> Tensor:
    """A hook that returns rewards or advantages. An unscored rollout keeps its NaN reward and gets advantage 0."""
    result = _call(owner, hook, groups, so_far, groups.rewards.shape).to(groups.rewards)
    unscored = groups.rewards.isnan()
    if not (result.isfinite() | unscored).all():
        raise ValueError(
            f"{name_of(owner)}.{hook} returned NaN or infinity for a scored rollout. Check for a division by a std of "
            "0, and for a mean that takes in the NaN rewards of unscored rollouts."
        )
    return result.masked_fill(unscored, torch.nan if hook == "shape_rewards" else 0.0)


def run_turn_hook(method: ShapingMethod, groups: Groups, advantages: Tensor) -> Tensor:
    result = _call(method, "turn_advantages", groups, (advantages,), advantages.shape).to(advantages)
    result = result.where(groups.require("turn_mask") & ~groups.rewards.isnan()[..., None], 0)
    if not result.isfinite().all():
        raise ValueError(f"{name_of(method)}.turn_advantages returned NaN or infinity for a turn of a scored rollout.")
    return result


def run_mask_hook(method: ShapingMethod, hook: str, groups: Groups, *so_far: Tensor) -> Tensor:
    """A hook that returns booleans: shaped like the verdict so far if there is one, and otherwise like the rewards."""
    result = _call(method, hook, groups, so_far, (so_far[0] if so_far else groups.rewards).shape)
    if result.dtype != torch.bool:
        raise ValueError(f"{name_of(method)}.{hook} must return booleans, but returned {result.dtype}.")
    return result.cpu()


def run_token_hook(method: ShapingMethod, tokens: Tokens) -> Tensor:
    result = _call(method, "token_advantages", tokens, (), tokens.mask.shape).where(tokens.mask, 0)
    if not result.isfinite().all():
        raise ValueError(f"{name_of(method)}.token_advantages returned NaN or infinity.")
    return result


def _call(owner: object, hook: str, signals: Signals, so_far: tuple[Tensor, ...], shape: torch.Size) -> Tensor:
    """A method may change what it is given in place. The next method, the rollout log and TRL must not see that."""
    copies = {name: _copy(part) for name, part in vars(signals).items() if name not in ("metrics", "columns")}
    result = getattr(owner, hook)(replace(signals, **copies), *map(_copy, so_far))
    if not isinstance(result, Tensor) or result.shape != shape:
        got = list(result.shape) if isinstance(result, Tensor) else type(result).__name__
        raise ValueError(f"{name_of(owner)}.{hook} must return a tensor shaped {list(shape)}, but returned {got}.")
    return result.detach()


def _copy(part: Any) -> Any:
    """Tensors, and containers down to a group's texts or row. What a row holds may be large, and is shared."""
    if isinstance(part, dict):
        return {name: _copy(value) for name, value in part.items()}
    if isinstance(part, list):
        return [item.copy() if isinstance(item, list | dict) else item for item in part]
    return part.clone() if isinstance(part, Tensor) else part
