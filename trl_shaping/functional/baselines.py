"""Ent-Adv (Cheng et al., 2025), Clip-Cov and KL-Cov (Cui et al., 2025) as per-token advantages.

Tensors are shaped [rollouts, tokens] and hold one micro-batch. `mask` is true for the tokens that the loss counts.
"""

import torch
from torch import Tensor


def entropy_advantages(advantages: Tensor, entropies: Tensor, alpha: float, kappa: float) -> Tensor:
    """A + min(α · H, |A| / κ)."""
    return advantages + torch.minimum(alpha * entropies, advantages.abs() / kappa)


def token_covariance(advantages: Tensor, logps: Tensor, mask: Tensor) -> Tensor:
    """(A - mean A)(log π - mean log π), and -inf outside the mask."""
    covariance = (advantages - advantages[mask].mean()) * (logps - logps[mask].mean())
    return covariance.masked_fill(~mask, -torch.inf)


def highest(scores: Tensor, mask: Tensor, share: float) -> Tensor:
    """True for the highest `share` of the masked tokens, and at least one. A score of -inf is never chosen."""
    count = max(int(share * int(mask.sum())), 1)
    positions = scores.flatten().topk(count).indices
    chosen = torch.zeros_like(mask).flatten().index_fill(0, positions, True)
    return chosen.view_as(mask) & (scores > -torch.inf)
