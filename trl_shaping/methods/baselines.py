"""The VANE paper's per-token baselines."""

import warnings
from dataclasses import dataclass

import torch
from torch import Tensor

from .._utils.errors import InputError, require_positive
from ..functional.baselines import entropy_advantages, highest, token_covariance
from .base import Setup, ShapingMethod, Tokens


@dataclass(kw_only=True)
class EntAdv(ShapingMethod):
    """Gives uncertain tokens a larger advantage (Cheng et al., 2025).

    The advantage is A + min(α · H, |A| / κ), with H the token's detached entropy. An advantage of 0 stays 0.

    Args:
        alpha: α, the weight of the entropy.
        kappa: κ. Above 1, the bonus cannot change an advantage's sign.
    """

    alpha: float = 0.4
    kappa: float = 2.0

    def __post_init__(self) -> None:
        require_positive(float, or_zero=True, alpha=self.alpha)
        require_positive(float, kappa=self.kappa)

    def token_advantages(self, tokens: Tokens) -> Tensor:
        return entropy_advantages(tokens.advantages, tokens.entropies, self.alpha, self.kappa)


@dataclass(kw_only=True)
class _ByCovariance(ShapingMethod):
    share: float = 2e-3

    def __post_init__(self) -> None:
        require_positive(float, share=self.share)
        if self.share > 1:
            raise InputError(f"share must be at most 1, but got {self.share}.")

    def check(self, setup: Setup) -> None:
        if setup.micro_batch_size == 1:
            warnings.warn(
                f"With one rollout in a micro-batch every covariance is 0, so {type(self).__name__} has nothing to go "
                "by. Raise per_device_train_batch_size.",
                stacklevel=2,
            )


@dataclass(kw_only=True)
class ClipCov(_ByCovariance):
    """Slows the fall of entropy by leaving a few tokens out of the gradient (Cui et al., 2025).

    A random `share` of the tokens gets no gradient. It is drawn from the unclipped ones with low < covariance < high.

    Args:
        share: The share of a micro-batch's tokens to leave out, 0.002 by default.
        low: The lower bound on a token's covariance of advantage and log-prob.
        high: The upper bound.
    """

    low: float = 1.0
    high: float = 5.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.low < self.high:
            raise InputError(f"ClipCov's low must be under its high, but got {self.low} and {self.high}.")

    def token_advantages(self, tokens: Tokens) -> Tensor:
        covariance = token_covariance(tokens.advantages, tokens.logps, tokens.mask)
        is_eligible = (covariance > self.low) & (covariance < self.high) & ~tokens.is_clipped
        # The highest random scores are a uniform draw from the eligible tokens.
        scores = torch.rand(covariance.shape, generator=tokens.generator).to(covariance.device)
        chosen = highest(scores.where(is_eligible, -torch.inf), tokens.mask, self.share)
        return tokens.advantages.masked_fill(chosen, 0)


@dataclass(kw_only=True)
class KLCov(_ByCovariance):
    """Slows the fall of entropy by holding a few tokens near the policy that sampled them (Cui et al., 2025).

    It adds coefficient · |d| to the loss of the `share` of tokens with the highest covariance, and clips no ratio.

    With d = log π - log π_old, the loss -A' · exp(d) has that gradient for A' = A - coefficient · sign(d) / exp(d).
    With one update for each rollout d is 0, and it is GRPO.

    Args:
        share: The share of a micro-batch's tokens to hold, 0.002 by default.
        coefficient: The weight of the penalty.
    """

    coefficient: float = 1.0
    clips_ratio = False

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(float, or_zero=True, coefficient=self.coefficient)

    def check(self, setup: Setup) -> None:
        super().check(setup)
        if setup.is_on_policy:
            warnings.warn("With one update for each rollout, KLCov equals GRPO. Raise num_iterations.", stacklevel=2)

    def token_advantages(self, tokens: Tokens) -> Tensor:
        chosen = highest(token_covariance(tokens.advantages, tokens.logps, tokens.mask), tokens.mask, self.share)
        drift = tokens.logps - tokens.old_logps
        return tokens.advantages - (self.coefficient * drift.sign() * (-drift).exp()).where(chosen, 0)
