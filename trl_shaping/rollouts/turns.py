"""From rollouts' turns, and the lists that reward functions gave for them, to the fields of `Groups`."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .groups import Turn


def turn_fields(turns: Sequence[Sequence[Turn]], rewards: Sequence[Sequence[float]], group_size: int) -> dict[str, Any]:
    """The fields of `Groups`, from each rollout's list of turns and list of their rewards."""
    counts = torch.tensor(list(map(len, turns)))
    mask = torch.arange(int(counts.max())) < counts[:, None]
    values = torch.zeros(mask.shape).masked_scatter(mask, torch.from_numpy(np.concatenate(rewards)).float())
    return {
        "turns": [list(turns[start : start + group_size]) for start in range(0, len(turns), group_size)],
        "turn_mask": mask.unflatten(0, (-1, group_size)),
        "turn_rewards": values.unflatten(0, (-1, group_size)),
    }


def weighted_turn_rewards(
    count: int, totals: Mapping[str, float], lists: Mapping[str, Sequence[float]], weights: Mapping[str, float]
) -> list[float]:
    """One rollout's reward for each turn. A function's total goes to the last turn, unless it gave a list."""
    rewards = [0.0] * count
    for name, total in totals.items():
        if name in lists:
            for turn, score in enumerate(lists[name]):
                rewards[turn] += weights[name] * score
        elif not math.isnan(total):
            rewards[-1] += weights[name] * total
    return rewards


def as_lists(values: Tensor, turn_mask: Tensor) -> list[list[float]]:
    """For each rollout, the values of the turns that it has."""
    counts = turn_mask.sum(2).flatten().tolist()
    return [row[:count] for row, count in zip(values.flatten(0, 1).tolist(), counts, strict=True)]
