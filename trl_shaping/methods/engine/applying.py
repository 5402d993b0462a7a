"""Methods on a batch of groups, with no trainer."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..._utils.errors import InputError
from ..._utils.names import as_list
from ...functional.groups import checked_rewards, narrow
from ...rollouts.groups import Groups
from ...rollouts.signals import SIGNALS
from ..registry import MethodChoice, method_entry
from .stack import MethodStack


def apply_methods(methods: MethodChoice | Sequence[MethodChoice], groups: Groups) -> Tensor:
    """The advantages that a trainer with these methods would give the rollouts of `groups`, before any per-token hook.

    They are shaped [groups, group_size], or like `groups.turn_mask` if a method gives each turn an advantage.
    What the methods log and record is in `groups.metrics` and `groups.columns` afterwards. A method that is given as
    an object updates its state, as in training.

    Args:
        methods: A method, or a list of them, in any form that `build_method` takes.
        groups: The rewards, and the signals that the methods need.

    Examples:
        >>> correct = torch.tensor([[1.0, 0, 0, 0]])
        >>> apply_methods(["maxrl"], Groups(rewards=correct, correct=correct))
        tensor([[ 3., -1., -1., -1.]])
    """
    stack = MethodStack([method_entry(choice) for choice in as_list(methods)])
    groups = replace(groups, rewards=narrow(checked_rewards(groups.rewards), groups.rewards))
    device = groups.rewards.device
    # Methods run on the CPU, as they do in training.
    tensors: dict[str, Any] = {name: value.cpu() for name, value in vars(groups).items() if torch.is_tensor(value)}
    groups = replace(groups, **tensors)
    for name, values in vars(groups).items():
        if torch.is_tensor(values) and values.shape[:2] != groups.rewards.shape:
            raise InputError(f"groups.{name} is shaped {list(values.shape)}, but rewards {list(groups.rewards.shape)}.")
    try:
        shaped = stack.run(groups)
        return (shaped.advantages if shaped.turn_advantages is None else shaped.turn_advantages).to(device)
    except (TypeError, AttributeError, InputError) as error:
        # The signals are not checked beforehand, because a method may do without one that it asks for.
        for entry in stack.entries:
            for signal in SIGNALS:
                if signal.name in entry.needs and not signal.is_optional and getattr(groups, signal.field) is None:
                    raise InputError(f"{entry.name} needs groups.{signal.field}, which is None.") from error
        raise
