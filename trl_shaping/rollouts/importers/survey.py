"""What another trainer's log does not say of itself: the size of its groups, and the weights of its rewards."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from ...runs.history import History, reward_metric
from ...runs.history_files import Warn
from ..log import REWARD_PREFIX
from ..weights import Floats, Weights, weights_from_advantages, weights_from_metrics
from .rows import FileGroups

# By chance, the advantages of half a group can add up to 0, so a smaller size needs several proofs.
_FEWEST_PROOFS = 6


@dataclass(frozen=True)
class Survey:
    """What a sample of a log's files shows.

    Attributes:
        group_size: None if the advantages do not show it. Rollouts with one prompt are then one group.
        weights: With NaN where they are not known.
        stand_in: The weight with which a reward of unknown weight is added.
    """

    group_size: int | None
    weights: Weights
    stand_in: float = 1.0

    def weights_for(self, file: FileGroups, history: History) -> Weights:
        """What this file's rewards are added with."""
        weights = {}
        for name in file.reward_names:
            logged = history.weight_at(name, file.groups[0][0]["step"])
            weights[name] = self.weights.get(name, math.nan) if logged is None else logged
        weights = file.weights or weights
        return {name: self.stand_in if math.isnan(weight) else weight for name, weight in weights.items()}


def survey(sample: Iterable[FileGroups], history: History, warn: Warn) -> Survey:
    # This collects the rewards and the advantages of each prompt at each step.
    by_prompt: list[tuple[Floats, Floats]] = []
    names: list[str] = []
    given = None
    for file in sample:
        names = names or file.reward_names
        given = file.weights
        for group in file.groups:
            rows = [[rollout.get(REWARD_PREFIX + name, math.nan) for name in names] for rollout in group]
            advantages = np.array([rollout["logged_advantage"] for rollout in group])
            if not np.isnan(advantages).any():
                by_prompt.append((np.array(rows), advantages))
    size = _group_size([advantages for _, advantages in by_prompt])
    if given:
        return Survey(size, given)
    if history.reward_names and all(reward_metric(name, "weight") in history for name in names):
        return Survey(size, {})
    if history.reward_names and (weights := weights_from_metrics(history)):
        return Survey(size, weights)

    groups: list[tuple[Floats, Floats]] = []
    for rewards, advantages in by_prompt:
        count = len(rewards) // size if size else 1
        groups += zip(np.split(rewards, count), np.split(advantages, count), strict=True)
    weights = weights_from_advantages(names, groups)
    if weights:
        if len(names) > 1:
            warn("The rewards' weights are worked out from the advantages, so they are relative to the largest.")
        # Without TRL's metrics, a column that never differs within a group may be one of log_extra.
        return Survey(size, weights, stand_in=1.0 if history.reward_names else 0.0)
    if len(names) > 1:
        warn(f"The reward is taken as the sum of the columns {', '.join(names)}.")
    return Survey(size, dict.fromkeys(names, math.nan))


def _group_size(by_prompt: Sequence[Floats]) -> int | None:
    """Several groups can have one prompt text, as with images. The advantages of a real group add up to 0."""
    common = math.gcd(*map(len, by_prompt))
    for size in range(2, common + 1):
        if common % size:
            continue
        groups = np.concatenate(by_prompt).reshape(-1, size)
        lengths = np.abs(groups).sum(1)
        is_proven = size == common or np.sum(lengths > 1e-2) >= _FEWEST_PROOFS
        if is_proven and np.all(np.abs(groups.sum(1)) <= 1e-2 + 1e-3 * lengths):
            return size
    return None
