"""What the rules are given of a run, and what they give back."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd

from .._utils.names import as_list
from ..rollouts.correctness import NO_REWARD, find_correctness, guessed_roles
from ..rollouts.weights import weights_from_metrics
from ..runs.history import Curve, History, reward_metric
from .trends import FEWEST_LOGS, Trend, trend_of


class Verdict(NamedTuple):
    """Whether a run has a trouble.

    Attributes:
        remedy: One thing to change. It is empty if the study's methods are the advice.
        step: From when the trouble shows, if it has a beginning.
        is_minor: It is there, but something else likely caused it, or the run learned in spite of it.
        is_premature: Early in a run it often passes by itself, so a running job is not told yet.
    """

    is_found: bool
    evidence: str
    remedy: str = ""
    step: int | None = None
    is_minor: bool = False
    is_premature: bool = False


class NotMeasuredError(Exception):
    """The log has too little to judge a trouble by. The message completes "It needs"."""


@dataclass(frozen=True)
class Observed:
    """A run, or one source of it.

    Attributes:
        history: TRL's metrics, and the same metrics as worked out from the rollouts.
        weights: Each reward's weight, with NaN where it is not known.
        judges: The names of the rewards that say which rollouts are correct.
        counts: A row for each logged batch of rollouts, as `Symptoms` makes them.
    """

    history: History
    weights: Mapping[str, float]
    judges: Sequence[str] = ()
    counts: pd.DataFrame = field(default_factory=pd.DataFrame)

    @property
    def trained_rewards(self) -> list[str]:
        """The rewards that have had a weight at any step."""
        names = [name for name in self.weights if name != NO_REWARD]
        return [
            name for name in names if self.weights[name] or self.history[reward_metric(name, "weight")].values.any()
        ]

    def mean_weight(self, name: str) -> float:
        logged = self.history[reward_metric(name, "weight")].values
        return float(logged.mean()) if self.has_schedule and len(logged) else self.weights[name]

    @cached_property
    def reward(self) -> Curve:
        """The total reward. Weights that change would give it a trend of their own, so then their means count."""
        if list(self.weights) == [NO_REWARD]:
            return self.history[NO_REWARD]
        if self.has_schedule:
            return self._weighted_sum({name: self.mean_weight(name) for name in self.weights})
        return self.history["reward"]

    @cached_property
    def has_schedule(self) -> bool:
        schedules = [self.history[reward_metric(name, "weight")].values for name in self.weights]
        return any(len(weights) and np.ptp(weights) > 1e-6 for weights in schedules)

    @cached_property
    def reward_trend(self) -> Trend | None:
        return trend_of(self.reward)

    @property
    def has_learned(self) -> bool:
        return self.reward_trend is not None and self.reward_trend.rises

    @cached_property
    def correctness(self) -> Curve:
        """The mean of the correctness rewards. It is an accuracy only if they are 0 or 1."""
        return self._weighted_sum({name: 1 / len(self.judges) for name in self.judges})

    @cached_property
    def accuracy(self) -> Curve:
        """The share of correct rollouts. It is empty if the log does not show it."""
        if "accuracy" not in self.history and len(self.judges) == 1 and self._is_0_or_1(self.judges[0]):
            return self.correctness
        return self.history["accuracy"]

    def require(self, metric: str, fewest: int = 1) -> Curve:
        curve = self.history[metric]
        if len(curve.values) < fewest:
            logs = f"{fewest} logs of " if fewest > 1 else ""
            raise NotMeasuredError(f"{logs}TRL's metric {metric}")
        return curve

    def require_reward_trend(self) -> Trend:
        if self.reward_trend is None:
            raise NotMeasuredError(f"{FEWEST_LOGS} logs of the reward")
        return self.reward_trend

    def with_learning_rate(self, change: str, factor: float) -> str:
        """Advice such as "Lower learning_rate from 1e-05 to 1e-06"."""
        rate = self.history.settings.get("learning_rate") or self.history["learning_rate"].values.max(initial=0)
        if not rate:
            return f"{change} learning_rate by a factor of {max(factor, 1 / factor):g}"
        return f"{change} learning_rate from {rate:.2g} to {rate * factor:.2g}"

    def checkpoint_up_to(self, step: int) -> str | None:
        """In words, the latest checkpoint that is not after this step."""
        if self.history.checkpoints:
            earlier = [saved for saved in self.history.checkpoints if saved <= step]
            return f"checkpoint-{earlier[-1]}" if earlier else None
        every = self.history.settings.get("save_steps")
        if not isinstance(every, int) or not 0 < every <= step:
            return None
        return f"checkpoint-{step - step % every}, if you have it"

    def _weighted_sum(self, weights: Mapping[str, float]) -> Curve:
        curves = {name: self.history[reward_metric(name)] for name in weights}
        steps = np.unique(np.concatenate([np.empty(0, np.int64), *(curve.steps for curve in curves.values())]))
        total = np.zeros(len(steps))
        for name, curve in curves.items():
            if len(curve.steps) and not math.isnan(weights[name]):
                total += weights[name] * np.interp(steps, curve.steps, curve.values)
        return Curve(steps, total)

    def _is_0_or_1(self, name: str) -> bool:
        """Of all rewards between 0 and 1 with a mean of m, only one of 0s and 1s has a variance of m(1 - m)."""
        means = self.history[reward_metric(name)].values
        stds = self.history[reward_metric(name, "std")].values
        if len(means) != len(stds) or not stds.any() or means.min() < 0 or means.max() > 1:
            return False
        # TRL's std is that of a sample, which is a little larger, and its mean over several steps is a little smaller.
        return bool(0.85 < np.sum(stds**2) / max(np.sum(means * (1 - means)), 1e-12) < 1.35)


def from_metrics(
    history: History,
    known_weights: Mapping[str, float] | None,
    correctness_reward: str | Sequence[str] | None,
    may_lack_named: bool = False,
) -> Observed:
    """A run of which only the metrics are known.

    Args:
        may_lack_named: It is no error if `correctness_reward` has not been logged. A running job may yet log it.
    """
    names = history.reward_names
    found = known_weights or weights_from_metrics(history) or {}
    weights = {}
    for name in names:
        logged = history.weight_at(name, history.last_step)
        weights[name] = found.get(name, math.nan) if logged is None else logged
    if may_lack_named and correctness_reward:
        correctness_reward = [name for name in as_list(correctness_reward) if name in names]
    rule = find_correctness(weights, guessed_roles(names), correctness_reward)
    return Observed(history, weights, rule.rewards if rule else ())
