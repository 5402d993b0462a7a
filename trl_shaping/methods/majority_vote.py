"""The reward of test-time reinforcement learning (Zuo et al., arXiv 2504.16084)."""

import warnings
from dataclasses import dataclass

import torch
from torch import Tensor

from ..functional import has_signal
from ..rollouts.groups import Groups
from .base import Setup, ShapingMethod


@dataclass(kw_only=True)
class MajorityVote(ShapingMethod):
    """Trains with no golds, by rewarding the answer that most rollouts give (TTRL, 2025).

    The reward is 1 for a group's commonest answer and 0 for any other. It takes no gold and no reward function.

    Answers that tie for the most votes all get 1, so the order of the rollouts does not matter. An unreadable answer
    never wins.
    """

    needs = ("answers",)
    reads_rewards = False
    acts_on_level_groups = True

    def check(self, setup: Setup) -> None:
        setup.require_summed_rewards(self, "the vote takes the place of the reward functions")

    def live_groups(self, groups: Groups, live: Tensor) -> Tensor:
        return has_signal(self._rewards(groups))

    def shape_rewards(self, groups: Groups) -> Tensor:
        if groups.rewards.isnan().all():
            warnings.warn(
                "Every reward function returned None for a whole batch, so MajorityVote has no rollout to train on. "
                "On data with no golds, leave reward_funcs out.",
                stacklevel=1,
            )
        if groups.readable is not None and not groups.readable.any():
            warnings.warn(
                "No completion in a batch has a readable answer, so MajorityVote has nothing to vote on. If the "
                "answers are not in a \\boxed{}, an <answer> block or an 'Answer:' line, pass an answer_extractor.",
                stacklevel=1,
            )
        return self._rewards(groups)

    def _rewards(self, groups: Groups) -> Tensor:
        ids = groups.require("answer_ids")
        has_reward = ~groups.rewards.isnan()
        can_vote = has_reward if groups.readable is None else has_reward & groups.readable
        votes = ((ids[:, :, None] == ids[:, None, :]) & can_vote[:, None, :]).sum(2).where(can_vote, 0)
        return (can_vote & (votes == votes.amax(1, keepdim=True))).float().where(has_reward, torch.nan)
