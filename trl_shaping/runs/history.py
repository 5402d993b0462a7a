"""The metrics that a trainer logged, under the names that TRL gives them today."""

import math
import re
from array import array
from bisect import bisect_left
from collections.abc import Mapping
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

LEVEL_SHARE = "frac_reward_zero_std"
CUT_OFF_SHARE = "completions/clipped_ratio"
LENGTH = "completions/mean_length"
CLIPPED_SHARE = "clip_ratio/region_mean"
SAMPLER_GAP = "sampling/sampling_logp_difference/mean"
IMPORTANCE_RATIO = "sampling/importance_sampling_ratio/mean"
MASKED_SHARE = "sampling/masked_mean"
# `compose` gives its reward this name.
COMPOSED_REWARD = "composed_reward"

# Only these and the rewards are kept, so that a long log takes little memory.
_METRICS = {
    *("reward", "reward_std", "eval_reward", "eval_rewards/exact_set_reward/mean", "accuracy"),
    *("loss", "grad_norm", "kl", "entropy", "learning_rate"),
    *(LEVEL_SHARE, CUT_OFF_SHARE, LENGTH, CLIPPED_SHARE, SAMPLER_GAP, IMPORTANCE_RATIO, MASKED_SHARE),
}
# Older releases of TRL, Unsloth, the first RLOOTrainer and the async trainer use these names.
_OTHER_NAMES = {
    "completion_length": LENGTH,
    "mean_completion_length": LENGTH,
    "clipped_completions_ratio": CUT_OFF_SHARE,
    "clip_ratio": CLIPPED_SHARE,
    "policy/clipfrac_avg": CLIPPED_SHARE,
    "objective/scores": "reward",
    "frac_zero_std_groups": LEVEL_SHARE,
}
_OF_A_REWARD = re.compile(r"rewards/(?:(.+)/(mean|std|group_std|weight)|([^/]+))")


class Curve(NamedTuple):
    """One metric's values, in the order of their steps."""

    steps: NDArray[np.int64]
    values: NDArray[np.float64]


class History:
    """A curve for each metric. Not every log has every metric.

    Attributes:
        settings: As much of the trainer's config as is known.
        checkpoints: The steps of the checkpoints that are known to exist.
    """

    def __init__(self) -> None:
        self.settings: dict[str, Any] = {}
        self.checkpoints: list[int] = []
        self.last_step = -1
        self._curves: dict[str, tuple[array[int], array[float]]] = {}

    def add(self, step: int, logs: Mapping[str, object]) -> None:
        """Adds one log. A step before the latest means that the run was restarted, so the later logs are dropped."""
        if step < self.last_step:
            self.drop_from(step)
        self.last_step = step
        for key, value in logs.items():
            name = _current_name(key)
            if name is None:
                continue
            if name not in self._curves:
                self._curves[name] = (array("q"), array("d"))
            steps, values = self._curves[name]
            # Unsloth logs some metrics under two names, and a step must count once.
            if steps and steps[-1] == step:
                steps.pop()
                values.pop()
            steps.append(step)
            values.append(_as_number(value))

    def drop_from(self, step: int) -> None:
        for name, (steps, values) in list(self._curves.items()):
            kept = bisect_left(steps, step)
            del steps[kept:], values[kept:]
            if not steps:
                del self._curves[name]

    def fill_from(self, other: "History") -> None:
        """Takes each curve of `other` that has more points than this history's."""
        for name, curve in other._curves.items():
            if name not in self._curves or len(curve[0]) > len(self._curves[name][0]):
                self._curves[name] = curve
        self.last_step = max(self.last_step, other.last_step)

    def __contains__(self, name: str) -> bool:
        return name in self._curves

    def __getitem__(self, name: str) -> Curve:
        """The metric's finite values. A metric that was never logged has none."""
        steps, values = self.as_logged(name)
        is_finite = np.isfinite(values)
        return Curve(steps[is_finite], values[is_finite])

    def as_logged(self, name: str) -> Curve:
        """The metric with all its values, finite or not. TRL logs a mean of NaNs as None, which is NaN here."""
        steps, values = self._curves.get(name, ((), ()))
        return Curve(np.array(steps, np.int64), np.array(values, np.float64))

    @property
    def reward_names(self) -> list[str]:
        """The rewards, in the order in which they were first logged. A composed reward gives way to its parts."""
        means = [name for name in self._curves if name.startswith("rewards/") and name.endswith("/mean")]
        names = [name.removeprefix("rewards/").removesuffix("/mean") for name in means]
        return [name for name in names if name != COMPOSED_REWARD]

    def weight_at(self, name: str, step: int) -> float | None:
        """The reward's weight at a step, if the run logged its weights."""
        steps, weights = self[reward_metric(name, "weight")]
        return float(np.interp(step, steps, weights)) if len(steps) else None


def reward_metric(name: str, statistic: str = "mean") -> str:
    return f"rewards/{name}/{statistic}"


@cache
def _current_name(key: str) -> str | None:
    """The metric's name in today's TRL, or None for a metric that nothing reads."""
    match = _OF_A_REWARD.fullmatch(key)
    if match:
        statistic = (match[2] or "mean").removeprefix("group_")
        return reward_metric(match[1] or match[3], statistic)
    return key if key in _METRICS else _OTHER_NAMES.get(key)


def _as_number(value: Any) -> float:
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        return math.nan
