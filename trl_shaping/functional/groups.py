"""Statistics over groups that skip unscored rollouts and see through rounding."""

import torch
from torch import Tensor

from .._utils.errors import require_known

# TRL adds this to a group's standard deviation.
EPSILON = 1e-4
# TRL sums rewards in float32, so equal totals that are reached differently can be a few steps of it apart.
_ROUNDING = 4 * torch.finfo(torch.float32).eps


def widen(values: Tensor) -> Tensor:
    """The most precise float that the device has: dividing by ε magnifies rounding 10,000 times."""
    return values.to(torch.float32 if values.device.type == "mps" else torch.float64)


def narrow(result: Tensor, like: Tensor) -> Tensor:
    """Back from `widen`'s precision to that of `like`, but to no less than float32."""
    return result.to(torch.promote_types(like.dtype, torch.float32))


def checked_rewards(rewards: Tensor) -> Tensor:
    if rewards.dim() != 2:
        raise ValueError(f"rewards must be shaped [groups, group_size], but got {list(rewards.shape)}.")
    if rewards.isinf().any():
        raise ValueError("rewards must be finite, or NaN for an unscored rollout, but one is infinite.")
    return widen(rewards)


def checked_signal(name: str, signal: Tensor, scored: Tensor, dims: int = 2) -> Tensor:
    """A per-rollout signal, with 0 for unscored rollouts, whose values may be anything."""
    if signal.dim() != dims or signal.shape[:2] != scored.shape:
        expected = [*scored.shape, "dim"] if dims == 3 else list(scored.shape)
        raise ValueError(f"{name} must be shaped {expected}, but got {list(signal.shape)}.")
    if not scored.all():
        signal = signal.where(scored if dims == 2 else scored[..., None], 0)
    # Testing the sum is far quicker, but a sum of finite values can overflow.
    if not (signal.sum().isfinite() or signal.isfinite().all()):
        raise ValueError(f"{name} must be finite for every scored rollout.")
    return signal


def group_mean(values: Tensor, scored: Tensor) -> Tensor:
    """The mean of each group's scored values, shaped [groups, 1]. It is 0 if none is scored."""
    return values.where(scored, 0).sum(-1, keepdim=True) / scored.sum(-1, keepdim=True).clamp(min=1)


def centre(values: Tensor, scored: Tensor) -> Tensor:
    return (values - group_mean(values, scored)).where(scored, 0)


def standardize(values: Tensor, scored: Tensor) -> Tensor:
    """The z-score with the population standard deviation."""
    centred = centre(values, scored)
    return centred / (group_mean(centred.square(), scored).sqrt() + EPSILON)


def rounding_tolerance(rewards: Tensor) -> Tensor:
    """How far apart a group's rewards may be and still count as equal, shaped [groups, 1]."""
    return _ROUNDING * rewards.nan_to_num().abs().amax(-1, keepdim=True).clamp(min=1)


def has_signal(rewards: Tensor) -> Tensor:
    """For each group, whether its scored rewards differ by more than rounding.

    Args:
        rewards: Shaped `[groups, group_size]`, with NaN for a rollout that has no reward.
    """
    wide = checked_rewards(rewards)
    highest = wide.nan_to_num(nan=-torch.inf).amax(-1)
    lowest = wide.nan_to_num(nan=torch.inf).amin(-1)
    return highest - lowest > rounding_tolerance(wide)[:, 0]


def grpo_advantages(rewards: Tensor, scale_rewards: str = "group") -> Tensor:
    """TRL's advantage, (r - mean) / (sample std + ε), except that a group of equal rewards gets exactly 0.

    Args:
        rewards: Shaped `[groups, group_size]`, with NaN for a rollout that has no reward.
        scale_rewards: Where the std is taken: over the "group", over the "batch", or "none" for no division.
    """
    require_known("scale_rewards", scale_rewards, ("group", "batch", "none"))
    wide = checked_rewards(rewards)
    advantages = centre(wide, ~wide.isnan())
    if scale_rewards != "none":
        pool = wide if scale_rewards == "group" else wide.reshape(1, -1)
        scored = ~pool.isnan()
        degrees_of_freedom = (scored.sum(-1, keepdim=True) - 1).clamp(min=1)
        variance = centre(pool, scored).square().sum(-1, keepdim=True) / degrees_of_freedom
        advantages = advantages / (variance.sqrt() + EPSILON)
    return narrow(advantages.where(has_signal(wide)[:, None], 0), rewards)
