"""On-policy distillation (Agarwal et al., arXiv 2306.13649), and with a reward KDRL (Xu et al., arXiv 2506.02208)."""

import os
from dataclasses import dataclass
from typing import TYPE_CHECKING

from torch import Tensor

from .._utils.errors import require_positive
from .base import ShapingMethod, Tokens

if TYPE_CHECKING:
    from transformers import PreTrainedModel


@dataclass(kw_only=True)
class Distill(ShapingMethod):
    """Favours the tokens that a teacher finds likelier than the policy does (Agarwal et al., 2023).

    A + weight · (log p_teacher - log p_sampler) of the sampled token, both at the sampling temperature.

    With no reward function A is 0, and this is plain on-policy distillation. A teacher that equals the policy adds 0.
    For an end token, each model's log-prob is that of ending with any end token.

    Args:
        teacher: A model or a LoRA adapter with the policy's vocabulary, its name, or the URL of a vLLM server.
        weight: The size of the term, beside the rollout's advantage.
        teacher_model: The teacher's name on its server, if that serves several models.
    """

    teacher: "str | os.PathLike[str] | PreTrainedModel | None" = None
    weight: float = 1.0
    teacher_model: str | None = None
    needs = ("teacher",)
    acts_on_level_groups = True

    def __post_init__(self) -> None:
        require_positive(float, or_zero=True, weight=self.weight)
        if isinstance(self.teacher, os.PathLike):
            self.teacher = os.fspath(self.teacher)

    def token_advantages(self, tokens: Tokens) -> Tensor:
        assert tokens.teacher_logps is not None
        gap = tokens.teacher_logps - tokens.old_logps
        tokens.log("distill/gap", gap)
        return tokens.advantages + self.weight * gap
