"""Measures of what shaping did to a group."""

import torch
from torch import Tensor

from .groups import checked_rewards, checked_signal, narrow, rounding_tolerance, widen


def effective_answer_sets(advantages: Tensor, answer_ids: Tensor, *, squared: bool = False) -> Tensor:
    """K_eff (EARS, Eq. 16-17): exp of the entropy of |advantage| mass over a group's distinct answers.

    Returns [groups], with NaN for a group whose advantages are all 0. `squared` takes advantage² as the mass.
    """
    answer_ids = checked_signal("answer_ids", answer_ids, torch.ones_like(advantages, dtype=torch.bool))
    mass = widen(advantages).square() if squared else widen(advantages).abs()
    share = mass / mass.sum(-1, keepdim=True)
    same_answer = answer_ids[:, :, None] == answer_ids[:, None, :]
    share_of_answer = (same_answer * share[:, None, :]).sum(-1)
    return narrow((-torch.xlogy(share, share_of_answer).sum(-1)).exp(), advantages)


def inverted_groups(rewards: Tensor, shaped_rewards: Tensor) -> Tensor:
    """[groups]: whether shaping put some rollout above one that had earned a higher reward."""
    return (_beats(rewards) & _beats(shaped_rewards).mT).flatten(1).any(-1)


def _beats(rewards: Tensor) -> Tensor:
    wide = checked_rewards(rewards)
    return wide[:, :, None] - wide[:, None, :] > rounding_tolerance(wide)[..., None]
