"""This library's method. docs/results.md says what it scores."""

from dataclasses import dataclass

from torch import Tensor

from .._utils.errors import require_positive
from ..rollouts.groups import Groups
from .base import ShapingMethod


@dataclass(kw_only=True)
class Explore(ShapingMethod):
    """Unlearns wrong answers that a group repeats, and keeps right answers varied.

    A - penalty · s if wrong, and A - variety · (s - the right rollouts' mean s) if right.

    s is the number of other rollouts with the same answer and verdict, divided by G. So a wrong answer that a group
    repeats is unlearned, also where no rollout is right. Among the right ones, advantage moves from common answers to
    rare ones and its sum stays the same. Where a prompt has one right answer, that second term is exactly 0.
    Unreadable answers count as one answer. If a group has no readable answer, identical texts count as the same.

    Args:
        penalty: How hard a repeated wrong answer is pushed down.
        variety: How much advantage moves from common right answers to rare ones.

    Examples:
        >>> trainer = ShapedGRPOTrainer(model, reward_funcs, args, train_dataset, methods=[Explore(variety=2)])
    """

    penalty: float = 1.0
    variety: float = 1.0
    needs = ("correct", "answers")
    acts_on_level_groups = True

    def __post_init__(self) -> None:
        require_positive(float, or_zero=True, penalty=self.penalty, variety=self.variety)

    def live_groups(self, groups: Groups, live: Tensor) -> Tensor:
        return live | (self._term(groups) != 0).any(1)

    def shape_advantages(self, groups: Groups, advantages: Tensor) -> Tensor:
        return advantages - self._term(groups)

    def _term(self, groups: Groups) -> Tensor:
        ids = groups.require("answer_ids")
        right = groups.right
        same = ids[:, :, None] == ids[:, None, :]
        wrong = groups.wrong
        # Each rollout matches itself, which is no copy.
        wrong_copies = ((same & wrong[:, None, :]).sum(2) - 1) * wrong
        right_copies = ((same & right[:, None, :]).sum(2) - 1) * right
        usual = right_copies.sum(1, keepdim=True) / right.sum(1, keepdim=True)
        term = self.penalty * wrong_copies + self.variety * (right_copies - usual).where(right, 0)
        return term / groups.scored.sum(1, keepdim=True).clamp(min=1)
