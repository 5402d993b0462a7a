"""EARS, Eq. 1-10: advantages that lean towards a group's most uncertain rollouts, and the process reward's heads."""

import math

import torch
from torch import Tensor

from .._utils.errors import InputError, require_known
from .groups import EPSILON, checked_rewards, checked_signal, has_signal, narrow, widen

DEFAULT_ALPHA = 0.5
DEFAULT_DECAY = 2.0


def top_k_entropy(logits: Tensor, k: int, *, temperature: float = 1.0) -> Tensor:
    """Entropy in nats of the k likeliest tokens, renormalised: [..., vocab] -> [...]. Log-probabilities serve too.

    Args:
        logits: The scores of the next token.
        k: How many tokens count.
        temperature: The logits are divided by this first.
    """
    if k < 1:
        raise InputError(f"k must be at least 1, but got {k}.")
    if not temperature > 0:
        raise InputError(f"temperature must be positive, but got {temperature}.")
    likeliest = narrow(logits.topk(min(k, logits.size(-1))).values, logits)
    return torch.special.entr((likeliest / temperature).softmax(-1)).sum(-1)


def ears_alpha(step: int, total_steps: int, alpha: float = DEFAULT_ALPHA, decay: float = DEFAULT_DECAY) -> float:
    """EARS's α at a step: α₀ (1 - γ s/S), clamped at 0.

    Args:
        step: s, the optimiser steps taken so far.
        total_steps: S, the steps of the whole run.
        alpha: α₀.
        decay: γ. An infinite decay gives 0 from step 0.
    """
    _check_alpha(alpha)
    if not decay >= 0:
        raise InputError(f"EARS's decay must be at least 0, but got {decay}.")
    if total_steps < 1 or step < 0:
        raise InputError(f"The schedule needs step >= 0 and total_steps >= 1, but got {step} and {total_steps}.")
    # At step 0 the formula would multiply infinity by 0.
    if math.isinf(decay):
        return 0.0
    return alpha * max(0.0, 1 - decay * step / total_steps)


def ears_weights(uncertainty: Tensor, alpha: float, *, scored: Tensor | None = None) -> Tensor:
    """EARS's weights within each group: w ∝ exp(-α · rank), with rank 0 the most uncertain rollout.

    Args:
        uncertainty: Shaped `[groups, group_size]`. Equal values share their mean rank.
        alpha: α. At 0 all weights are equal.
        scored: False for the rollouts to leave out.
    """
    return narrow(_weights(uncertainty, alpha, scored), uncertainty)


def ears_advantages(
    rewards: Tensor,
    uncertainty: Tensor,
    alpha: float,
    *,
    unbiased_std: bool = False,
    scale: bool = True,
    max_advantage: float | None = None,
) -> Tensor:
    """(r - μ_w) / (σ_w + ε), with the mean and variance weighted by `ears_weights`. Equal rewards give exactly 0.

    Args:
        rewards: Shaped `[groups, group_size]`, with NaN for a rollout that has no reward.
        uncertainty: Each rollout's mean token entropy.
        alpha: α, as `ears_alpha` gives it.
        unbiased_std: Divide the variance by 1 - Σw², so that α = 0 gives TRL's advantage.
        scale: If false, only subtract μ_w.
        max_advantage: Clip the result to ± this.
    """
    if max_advantage is not None and not max_advantage > 0:
        raise InputError(f"EARS's max_advantage must be positive, but got {max_advantage}.")
    wide = checked_rewards(rewards)
    scored = ~wide.isnan()
    weights = _weights(uncertainty, alpha, scored)
    weighted_mean = (weights * wide).nansum(-1, keepdim=True)
    advantages = (wide - weighted_mean).where(scored, 0)
    if scale:
        variance = (weights * advantages.square()).sum(-1, keepdim=True)
        if unbiased_std:
            correction = 1 - weights.square().sum(-1, keepdim=True)
            # The correction is 0 if one rollout has all the weight.
            variance = variance / correction.clamp(min=torch.finfo(wide.dtype).eps)
        advantages = advantages / (variance.sqrt() + EPSILON)
    if max_advantage is not None:
        advantages = advantages.clamp(-max_advantage, max_advantage)
    return narrow(advantages.where(has_signal(wide)[:, None], 0), rewards)


def aggregate_heads(scores: Tensor, *, aggregation: str = "top_mean", top_w: int = 2) -> Tensor:
    """Combine the heads of a process reward model into one score.

    Args:
        scores: The heads' outputs, along the last dimension.
        aggregation: "top_mean" for the mean of the `top_w` highest, or "median".
        top_w: How many heads "top_mean" takes.
    """
    require_known("aggregation", aggregation, ("top_mean", "median"))
    heads = scores.size(-1)
    ordered = narrow(scores, scores).sort(descending=True).values
    if aggregation == "median":
        # torch's own median would take the lower of the two middle heads, and not their mean.
        return ordered[..., (heads - 1) // 2 : heads // 2 + 1].mean(-1)
    if not isinstance(top_w, int) or not 1 <= top_w <= heads:
        raise InputError(f"top_w must be between 1 and the number of heads, {heads}, but got {top_w!r}.")
    return ordered[..., :top_w].mean(-1)


def _weights(uncertainty: Tensor, alpha: float, scored: Tensor | None) -> Tensor:
    _check_alpha(alpha)
    if scored is None:
        scored = torch.ones_like(uncertainty, dtype=torch.bool)
    uncertainty = checked_signal("uncertainty", uncertainty, scored)
    each = uncertainty[:, :, None]
    other = uncertainty[:, None, :]
    other_scored = scored[:, None, :]
    above = ((other > each) & other_scored).sum(-1)
    tied = ((other == each) & other_scored).sum(-1) - 1
    # Tied rollouts share their mean rank, so that their order in the batch does not matter.
    rank = widen(above) + widen(tied) / 2
    return (-alpha * rank).masked_fill(~scored, -torch.inf).softmax(-1).where(scored, 0)


def _check_alpha(alpha: float) -> None:
    if not 0 <= alpha < math.inf:
        raise InputError(f"EARS's alpha must be finite and at least 0, but got {alpha}.")
