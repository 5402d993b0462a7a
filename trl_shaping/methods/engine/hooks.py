"""The one place where a method's hooks are called, and held to the rules that all methods share."""

from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import Tensor

from ...rollouts.groups import Groups, chosen_groups
from ..base import Tokens
from .entries import MethodEntry

HOOKS = (
    "shape_rewards",
    "rollouts_to_keep",
    "compute_advantages",
    "shape_advantages",
    "turn_advantages",
    "token_advantages",
)
# If the per-token method has sources, this key of `Tokens.rollout` marks their rollouts.
IS_FOR_TOKEN_METHOD = "in_sources"
Signals = TypeVar("Signals", Groups, Tokens)


def run_hook(entry: MethodEntry, hook: str, groups: Groups, *so_far: Tensor) -> Tensor:
    """Runs a hook that returns rewards or advantages. An unscored rollout keeps a NaN reward and advantage 0."""
    unchanged = so_far[0] if so_far else groups.rewards
    result = _on_its_sources(entry, hook, groups, so_far, unchanged).to(groups.rewards)
    unscored = groups.rewards.isnan()
    if not (result.isfinite() | unscored).all():
        raise ValueError(
            f"{entry.name}.{hook} returned NaN or infinity for a scored rollout. Check for a division by a std of "
            "0, and for a mean that takes in the NaN rewards of unscored rollouts."
        )
    return result.masked_fill(unscored, torch.nan if hook == "shape_rewards" else 0.0)


def run_turn_hook(entry: MethodEntry, groups: Groups, advantages: Tensor) -> Tensor:
    result = _on_its_sources(entry, "turn_advantages", groups, (advantages,), advantages).to(advantages)
    result = result.where(groups.require("turn_mask") & ~groups.rewards.isnan()[..., None], 0)
    if not result.isfinite().all():
        raise ValueError(f"{entry.name}.turn_advantages returned NaN or infinity for a turn of a scored rollout.")
    return result


def run_mask_hook(entry: MethodEntry, hook: str, groups: Groups, *so_far: Tensor) -> Tensor:
    """Runs a hook that returns booleans, shaped like the verdict so far or else like the rewards."""
    unchanged = so_far[0] if so_far else torch.ones_like(groups.rewards).bool()
    result = _on_its_sources(entry, hook, groups, so_far, unchanged)
    if result.dtype != torch.bool:
        raise ValueError(f"{entry.name}.{hook} must return booleans, but returned {result.dtype}.")
    return result.cpu()


def run_token_hook(entry: MethodEntry, tokens: Tokens) -> Tensor:
    if IS_FOR_TOKEN_METHOD in tokens.rollout:
        rows = tokens.rollout[IS_FOR_TOKEN_METHOD][:, 0].bool()
        result = tokens.advantages.clone()
        parts: dict[str, Any] = {name: part[rows] for name, part in vars(tokens).items() if torch.is_tensor(part)}
        chosen = replace(tokens, **parts, rollout={name: values[rows] for name, values in tokens.rollout.items()})
        if rows.any():
            result[rows] = _call(entry, "token_advantages", chosen, (), chosen.mask.shape).to(result)
    else:
        result = _call(entry, "token_advantages", tokens, (), tokens.mask.shape)
    result = result.where(tokens.mask, 0)
    if not result.isfinite().all():
        raise ValueError(f"{entry.name}.token_advantages returned NaN or infinity.")
    return result


def _on_its_sources(
    entry: MethodEntry, hook: str, groups: Groups, so_far: tuple[Tensor, ...], elsewhere: Tensor
) -> Tensor:
    """The hook's result for the groups that the method sees, and `elsewhere` for the others."""
    seen = entry.seen_groups(groups.sources)
    if seen is None:
        return _call(entry, hook, groups, so_far, elsewhere.shape)
    if not seen.any():
        return elsewhere
    columns = {name: values[seen] for name, values in groups.columns.items()}
    chosen = replace(chosen_groups([groups], seen.nonzero()[:, 0].tolist()), metrics=groups.metrics, columns=columns)
    result = _call(entry, hook, chosen, tuple(values[seen] for values in so_far), elsewhere[seen].shape).cpu()
    for name, values in columns.items():
        before = groups.columns.get(name, torch.full_like(groups.rewards, torch.nan))
        groups.columns[name] = before.float().index_put((seen,), values.float().cpu())
    dtype = torch.promote_types(result.dtype, elsewhere.dtype)
    return elsewhere.to(dtype).index_put((seen,), result.to(dtype))


def _call(entry: MethodEntry, hook: str, signals: Signals, so_far: tuple[Tensor, ...], shape: torch.Size) -> Tensor:
    """A method may change what it is given in place. The next method, the rollout log and TRL must not see that."""
    copies = {name: _copy(part) for name, part in vars(signals).items() if name not in ("metrics", "columns")}
    result = getattr(entry.method, hook)(replace(signals, **copies), *map(_copy, so_far))
    if not isinstance(result, Tensor) or result.shape != shape:
        got = list(result.shape) if isinstance(result, Tensor) else type(result).__name__
        raise ValueError(f"{entry.name}.{hook} must return a tensor shaped {list(shape)}, but returned {got}.")
    return result.detach()


def _copy(part: object) -> Any:
    """Copies tensors, and containers down to a group's texts or row. A row's values may be large, and are shared."""
    if isinstance(part, dict):
        return {name: _copy(value) for name, value in part.items()}
    if isinstance(part, list):
        return [item.copy() if isinstance(item, list | dict) else item for item in part]
    return part.clone() if isinstance(part, Tensor) else part
