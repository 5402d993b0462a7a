"""From the rewards' scores to advantages and metrics. Both trainers come this way, and replay does from `shape` on."""

from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..._utils.ranks import from_first_rank, gather, rank
from ...answers.identity import AnswerReader
from ...rollouts.gather import LocalRollouts, gather_groups
from ...rollouts.groups import Groups
from ...rollouts.scoring import Scoring
from ...rollouts.turns import turn_fields, weighted_turn_rewards
from .metrics import answer_spread, log_changes, log_reward_shaping
from .sources import log_sources
from .stack import MethodStack, Shaped


def scored_groups(
    stack: MethodStack,
    scoring: Scoring,
    per_function: Tensor,
    local: LocalRollouts,
    *,
    group_size: int,
    needs: Collection[str],
    read_answer: AnswerReader,
    wants_all: bool = False,
    **fields: Any,
) -> tuple[Groups, Tensor]:
    """Whole groups, and which of them were embedded and had their answers compared. Every rank must call this.

    Args:
        per_function: [all ranks' rollouts, reward functions].
        wants_all: A trainer's subclass has a hook, and cannot say which groups and answers it needs.
        fields: The other fields of `Groups`.
    """
    by_function = scoring.by_function(per_function, group_size)
    fields |= scoring.group_fields(by_function, total := scoring.total(by_function))
    fields["sources"] = None if local.sources is None else gather(list(local.sources))[::group_size]
    wanted = from_first_rank(stack.groups_to_shape(fields["rewards"], fields["sources"])) | wants_all
    if "turns" in needs:
        totals = per_function[rank() * len(local.turns) :].tolist()
        rewards = [
            weighted_turn_rewards(len(turns), dict(zip(scoring.weights, row, strict=True)), lists, scoring.weights)
            for turns, row, lists in zip(local.turns, totals, local.turn_scores, strict=False)
        ]
        fields |= turn_fields(gather(list(local.turns)), gather(rewards), group_size)
    groups = gather_groups(
        local=local, needs=needs, wanted=wanted, read_answer=read_answer, by_value=wants_all, **fields
    )
    log_sources(groups, total)
    return groups, wanted


def shape(
    stack: MethodStack, groups: Groups, call: Callable[..., Tensor] | None = None, unshaped: Tensor | None = None
) -> Shaped:
    """Runs the methods, and logs what they did in `groups.metrics`.

    Args:
        call: As for `MethodStack.run`.
        unshaped: TRL's advantages, for a run in which nothing takes their place.
    """
    if unshaped is None:
        shaped = stack.run(groups, call)
    else:
        shaped = Shaped(groups.rewards, torch.ones_like(groups.rewards, dtype=torch.bool), unshaped)
    if stack.reward_shapers or not torch.equal(shaped.rewards.nan_to_num(), groups.rewards.nan_to_num()):
        log_reward_shaping(groups, shaped.rewards)
    trained = shaped.advantages if shaped.turn_advantages is None else shaped.turn_advantages
    # With a per-token method, the changes are logged over tokens.
    if (stack.methods or call) and not (stack.token_method and groups.is_training):
        log_changes(groups, trained)
    groups.log("shaping/k_eff", answer_spread(replace(groups, rewards=shaped.rewards), shaped.advantages))
    groups.log("shaping/max_advantage", trained.abs().max())
    return shaped
