"""From whole groups to advantages and metrics. Both trainers and replay come this way."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from ...rollouts.groups import Groups, Shaped
from .metrics import answer_spread, log_changes, log_reward_shaping
from .stack import MethodStack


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
    if (stack.entries or call) and not (stack.token_method and groups.is_training):
        log_changes(groups, trained)
    groups.log("shaping/k_eff", answer_spread(replace(groups, rewards=shaped.rewards), shaped.advantages))
    groups.log("shaping/max_advantage", trained.abs().max())
    return shaped
