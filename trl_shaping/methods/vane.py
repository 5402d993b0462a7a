"""VANE as a shaping method."""

from collections.abc import Collection
from dataclasses import dataclass

import torch
from torch import Tensor

from .._utils.loading import as_device, as_dtype
from ..embeddings import DEFAULT_EMBEDDING_MODEL, Embedder
from ..functional.groups import has_signal
from ..functional.vane import (
    DEFAULT_BALANCE,
    DEFAULT_ERRORS,
    DEFAULT_INTENSITY,
    DEFAULT_OUTCOME,
    check_vane_settings,
    vane_parts,
)
from ..rollouts.groups import Groups
from .base import ShapingMethod


@dataclass(kw_only=True)
class VANE(ShapingMethod):
    """Rewards novel rollouts that beat their group's mean, and penalises novel ones below it (He et al., 2026).

    R' = R + β · sign(R - mean R) · (λ · outcome novelty + (1 - λ) · semantic novelty). A group of equal rewards has
    sign 0 and is left alone, unless `errors="reward"` drops the sign.

    Args:
        outcome: How outcome novelty is scored: "sss" by how rare the final answer is, or "rsd" by how far the reward is
            from the group's mean. A group with no readable answer always gets "rsd".
        balance: λ, the weight of outcome novelty. Semantic novelty has the rest, so at 1 no embedder is loaded.
        intensity: β, the size of the novelty term beside the reward. It is not TRL's `beta`, the KL weight.
        errors: What novelty does to a rollout below the mean: "penalize" it, "ignore" it, or "reward" it.
        clamp_novelty: Floor the mixed score at 0, so that a wrong answer cannot overtake a right one.
        embedding_model: A sentence-transformers model, or "policy" for the policy's own hidden states.
        embedding_device: Where the embedder runs. By default it runs on each rank's own device.
        embedding_dtype: The embedder's dtype: "auto" for as saved, "float32", "bfloat16" or "float16".
    """

    outcome: str = DEFAULT_OUTCOME
    balance: float = DEFAULT_BALANCE
    intensity: float = DEFAULT_INTENSITY
    errors: str = DEFAULT_ERRORS
    clamp_novelty: bool = False
    embedding_model: str | Embedder = DEFAULT_EMBEDDING_MODEL
    embedding_device: str | torch.device | None = None
    embedding_dtype: str | torch.dtype = "auto"

    def __post_init__(self) -> None:
        check_vane_settings(self.outcome, self.balance, self.intensity, self.errors)
        as_device(self.embedding_device)
        as_dtype(self.embedding_dtype)

    @property
    def needs(self) -> Collection[str]:
        needs = set()
        if self.intensity > 0 and self.balance > 0 and self.outcome == "sss":
            needs.add("answers")
        if self.intensity > 0 and self.balance < 1:
            needs.add("embeddings")
        return needs

    @property
    def acts_on_level_groups(self) -> bool:  # type: ignore[override]
        return self.errors == "reward"

    def groups_to_shape(self, rewards: Tensor) -> Tensor:
        return super().groups_to_shape(rewards) if self.acts_on_level_groups else has_signal(rewards)

    def shape_rewards(self, groups: Groups) -> Tensor:
        parts = vane_parts(
            groups.rewards,
            groups.answer_ids,
            groups.embeddings,
            self.outcome,
            self.balance,
            self.intensity,
            self.errors,
            self.clamp_novelty,
            groups.readable,
        )
        shaped = self.groups_to_shape(groups.rewards)[:, None] & ~groups.rewards.isnan()
        if parts.outcome is not None:
            groups.log("vane/outcome_novelty", parts.outcome[shaped])
        if parts.semantic is not None:
            # The mean of a z-score is always 0, so its size is logged.
            groups.log("vane/semantic_novelty", parts.semantic[shaped].abs())
        groups.log("vane/novelty", parts.novelty[shaped].abs())
        columns = {"outcome_novelty": parts.outcome, "semantic_novelty": parts.semantic, "novelty": parts.novelty}
        for name, values in columns.items():
            if values is not None:
                groups.record(name, values.where(shaped, torch.nan))
        return parts.rewards
