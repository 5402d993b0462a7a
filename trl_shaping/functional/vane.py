"""VANE, Eq. 1-9: a novelty bonus for above-mean rollouts and a novelty penalty for below-mean ones."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .._utils.errors import InputError, require_known
from .groups import (
    centre,
    checked_rewards,
    checked_signal,
    has_signal,
    narrow,
    rounding_tolerance,
    standardize,
    widen,
)

DEFAULT_OUTCOME = "sss"
DEFAULT_BALANCE = 0.5
DEFAULT_INTENSITY = 2.0
DEFAULT_ERRORS = "penalize"
# The float64 copy of this many groups' embeddings stays in the processor's cache.
_GROUPS_AT_ONCE = 32


class VANEParts(NamedTuple):
    """The shaped rewards and the scores behind them. A score that has no weight is None."""

    rewards: Tensor
    outcome: Tensor | None
    semantic: Tensor | None
    novelty: Tensor


def reward_divergence(rewards: Tensor) -> Tensor:
    """VANE's RSD, which says how far a reward is from its group's: |R - mean| / (population std + ε).

    Args:
        rewards: Shaped `[groups, group_size]`, with NaN for a rollout that has no reward.
    """
    wide = checked_rewards(rewards)
    return narrow(standardize(wide, ~wide.isnan()).abs().where(has_signal(wide)[:, None], 0), rewards)


def solution_sparsity(answer_ids: Tensor, *, scored: Tensor | None = None) -> Tensor:
    """VANE's SSS, which says how rare an answer is: 1 - the share of the group that gave the same one.

    Args:
        answer_ids: Integers shaped `[groups, group_size]`, which are equal within a group for equal answers.
        scored: False for the rollouts to leave out.
    """
    if scored is None:
        scored = torch.ones_like(answer_ids, dtype=torch.bool)
    answer_ids = checked_signal("answer_ids", answer_ids, scored)
    same = ((answer_ids[:, :, None] == answer_ids[:, None, :]) & scored[:, None, :]).sum(-1)
    return narrow((1 - widen(same) / scored.sum(-1, keepdim=True)).where(scored, 0), answer_ids)


def semantic_novelty(embeddings: Tensor, *, scored: Tensor | None = None) -> Tensor:
    """VANE's SPD, which says how unusual a text is: the z-score of its cosine distance from the group's mean.

    Args:
        embeddings: Shaped `[groups, group_size, dim]`.
        scored: False for the rollouts to leave out.
    """
    if scored is None:
        scored = embeddings.new_ones(embeddings.shape[:2], dtype=torch.bool)
    return narrow(_semantic_novelty(embeddings, scored), embeddings)


def _semantic_novelty(embeddings: Tensor, scored: Tensor) -> Tensor:
    parts = checked_signal("embeddings", embeddings, scored, dims=3).split(_GROUPS_AT_ONCE)
    return standardize(1 - torch.cat([_cosine_to_mean(widen(part)) for part in parts]), scored)


def _cosine_to_mean(wide: Tensor) -> Tensor:
    # A cosine ignores the length, so the sum serves as the mean.
    centroid = wide.sum(1, keepdim=True)
    lengths = wide.norm(dim=-1) * centroid.norm(dim=-1)
    return (wide @ centroid.mT)[..., 0] / lengths.clamp(min=torch.finfo(wide.dtype).tiny)


def vane_rewards(
    rewards: Tensor,
    *,
    answer_ids: Tensor | None = None,
    embeddings: Tensor | None = None,
    outcome: str = DEFAULT_OUTCOME,
    balance: float = DEFAULT_BALANCE,
    intensity: float = DEFAULT_INTENSITY,
    errors: str = DEFAULT_ERRORS,
    clamp_novelty: bool = False,
) -> Tensor:
    """R + β · sign(R - mean R) · (λ · outcome + (1 - λ) · semantic). Equal rewards and NaNs come back unchanged.

    Args:
        rewards: Shaped `[groups, group_size]`, with NaN for a rollout that has no reward.
        answer_ids: Integers that are equal within a group for equal answers. Needed for "sss" unless `balance` is 0.
        embeddings: [groups, group_size, dim]. Needed unless `balance` is 1.
        outcome: "sss" for `solution_sparsity` or "rsd" for `reward_divergence`.
        balance: λ.
        intensity: β.
        errors: "penalize" is the formula above. "ignore" leaves below-mean rollouts unshaped. "reward" drops the
            sign, and so shapes groups of equal rewards too.
        clamp_novelty: Floor the hybrid score at 0.
    """
    return vane_parts(rewards, answer_ids, embeddings, outcome, balance, intensity, errors, clamp_novelty).rewards


def vane_parts(
    rewards: Tensor,
    answer_ids: Tensor | None,
    embeddings: Tensor | None,
    outcome: str,
    balance: float,
    intensity: float,
    errors: str,
    clamp_novelty: bool,
    readable: Tensor | None = None,
) -> VANEParts:
    """`readable` is false for a rollout with no answer. A group that has none gets RSD in place of SSS."""
    check_vane_settings(outcome, balance, intensity, errors)
    wide = checked_rewards(rewards)
    scored = ~wide.isnan()
    novelty = torch.zeros_like(wide)
    outcome_score = semantic_score = None
    if intensity > 0 and balance > 0:
        if outcome == "rsd":
            outcome_score = reward_divergence(wide)
        elif answer_ids is None:
            raise ValueError('outcome="sss" needs answer_ids. Pass them, or use outcome="rsd" or balance=0.')
        else:
            outcome_score = solution_sparsity(answer_ids, scored=scored)
            if readable is not None:
                outcome_score = outcome_score.where(readable.any(1, keepdim=True), reward_divergence(rewards))
        novelty = novelty + balance * widen(outcome_score)
    if intensity > 0 and balance < 1:
        if embeddings is None:
            raise ValueError("The semantic score needs embeddings. Pass them, or use balance=1.")
        semantic_score = _semantic_novelty(embeddings, scored)
        novelty = novelty + (1 - balance) * semantic_score
    if clamp_novelty:
        novelty = novelty.clamp(min=0)
    shaped = wide + intensity * _alignment(wide, errors) * novelty
    return VANEParts(narrow(shaped, rewards), outcome_score, semantic_score, novelty)


def check_vane_settings(outcome: str, balance: float, intensity: float, errors: str) -> None:
    require_known("VANE outcome", outcome, ("sss", "rsd"))
    require_known("VANE errors mode", errors, ("penalize", "ignore", "reward"))
    if not 0 <= balance <= 1:
        raise InputError(f"VANE's balance must be between 0 and 1, but got {balance}.")
    if not 0 <= intensity < math.inf:
        raise InputError(f"VANE's intensity must be finite and at least 0, but got {intensity}.")


def _alignment(rewards: Tensor, errors: str) -> Tensor:
    if errors == "reward":
        return torch.ones_like(rewards)
    deviation = centre(rewards, ~rewards.isnan())
    # A reward that equals the mean but for rounding must get no sign.
    sign = deviation.sign().where(deviation.abs() > rounding_tolerance(rewards), 0)
    return sign.clamp(min=0) if errors == "ignore" else sign
