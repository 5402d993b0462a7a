"""Historical exploration with a mean baseline (Song, Kempe and Munos, arXiv 2509.06941)."""

from collections import Counter
from dataclasses import dataclass
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from .._utils.errors import InputError, require_positive
from ..functional import has_signal
from ..rollouts.groups import Groups
from .base import ShapingMethod


@dataclass(kw_only=True)
class CountBonus(ShapingMethod):
    """Favours answers that a prompt has seldom had, over several epochs (Song, Kempe and Munos, 2025).

    A + strength · (b - the other rollouts' mean b), with b = 1 / sqrt(times this prompt has had this answer).

    The counts include the current batch, and are saved with each checkpoint. Evaluation does not add to them. A group
    that is all right is counted, but left alone. Unless prompts repeat, the counts are those within one group.

    Args:
        strength: The size of the bonus, beside advantages whose std is 1.
    """

    strength: float = 1.0
    needs = ("correct", "answers", "prompts")
    acts_on_level_groups = True

    def __post_init__(self) -> None:
        require_positive(float, or_zero=True, strength=self.strength)
        self.counts: Counter[str] = Counter()

    def live_groups(self, groups: Groups, live: Tensor) -> Tensor:
        return live | has_signal(self._bonus(groups)[0].where(groups.scored, torch.nan))

    def shape_advantages(self, groups: Groups, advantages: Tensor) -> Tensor:
        bonus, new_counts = self._bonus(groups)
        if groups.is_training:
            self.counts.update(new_counts)
        return advantages + bonus

    def state_dict(self) -> dict[str, Any]:
        return {"counts": dict(self.counts)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.counts = Counter(state["counts"])

    def _bonus(self, groups: Groups) -> tuple[Tensor, Counter[str]]:
        if groups.prompt_keys is None:
            raise InputError("CountBonus needs groups.prompt_keys, which is None.")
        scored = groups.scored
        pairs = []
        for prompt, keys in zip(groups.prompt_keys, groups.require("answer_keys").tolist(), strict=True):
            pairs += [f"{prompt} {key}" for key in keys]
        new_counts = Counter(compress(pairs, scored.flatten().tolist()))
        counts = [self.counts.get(pair, 0) + new_counts.get(pair, 0) for pair in pairs]
        rarity = torch.tensor(counts, dtype=torch.float64).view_as(scored).rsqrt().where(scored, torch.nan)
        others = (rarity.nansum(1, keepdim=True) - rarity) / (scored.sum(1, keepdim=True) - 1)
        is_all_right = groups.right.any(1) & ~groups.wrong.any(1)
        # Equal counts must give exactly 0, so that the group can be skipped.
        acts = has_signal(rarity) & ~is_all_right
        return (self.strength * (rarity - others)).where(scored & acts[:, None], 0).float(), new_counts
