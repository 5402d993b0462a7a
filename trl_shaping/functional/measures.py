"""Measures of what shaping did to a group."""

import torch
from torch import Tensor

from .groups import checked_rewards, checked_signal, narrow, rounding_tolerance, widen


def effective_answer_sets(advantages: Tensor, answer_ids: Tensor, *, squared: bool = False) -> Tensor:
    """For each group, K_eff: how many different answers the update acts on (EARS, equations 16 and 17).

    It is the exponential of the entropy of the absolute advantage, summed for each distinct answer. A group whose
    advantages are all 0 gets NaN.

    Args:
        advantages: Shaped `[groups, group_size]`.
        answer_ids: Integers shaped `[groups, group_size]`, which are equal within a group for equal answers.
        squared: Sum the squared advantage in place of the absolute one.
    """
    answer_ids = checked_signal("answer_ids", answer_ids, torch.ones_like(advantages, dtype=torch.bool))
    mass = widen(advantages).square() if squared else widen(advantages).abs()
    share = mass / mass.sum(-1, keepdim=True)
    same_answer = answer_ids[:, :, None] == answer_ids[:, None, :]
    share_of_answer = (same_answer * share[:, None, :]).sum(-1)
    # Summing over rollouts gives the same entropy as summing over answers, and needs no loop over groups.
    entropy = -torch.xlogy(share, share_of_answer).sum(-1)
    return narrow(entropy.exp(), advantages)


def inverted_groups(rewards: Tensor, shaped_rewards: Tensor) -> Tensor:
    """For each group, whether shaping put some rollout above one that had earned a higher reward.

    Args:
        rewards: Shaped `[groups, group_size]`, with NaN for a rollout that has no reward.
        shaped_rewards: The rewards after shaping, or the advantages.
    """
    return (_beats(rewards) & _beats(shaped_rewards).mT).flatten(1).any(-1)


def _beats(rewards: Tensor) -> Tensor:
    """For each pair of a group's rollouts, whether the first has the higher reward by more than rounding."""
    wide = checked_rewards(rewards)
    return wide[:, :, None] - wide[:, None, :] > rounding_tolerance(wide)[..., None]
