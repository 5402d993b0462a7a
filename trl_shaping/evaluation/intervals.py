"""95% confidence intervals. The question is the unit, since one question's samples are not independent."""

from collections.abc import Sequence
from typing import TypedDict

import numpy as np
from scipy import stats

from .._utils.intervals import bootstrap_interval


class Estimate(TypedDict):
    value: float
    low: float
    high: float


def estimate(*tasks: Sequence[float]) -> Estimate:
    """The mean of the tasks' means of per-question values between 0 and 1.

    A task's own interval is Wilson's if its values are all 0 or 1, or all equal, where a bootstrap would claim
    certainty. Otherwise it is a seeded percentile bootstrap. Tasks are joined by adding their margins in quadrature
    (Zou and Donner's MOVER), so a task with no correct answer still adds its doubt.
    """
    means, lows, highs = np.array([_of_one_task(np.asarray(values, dtype=float)) for values in tasks]).T
    below = float(np.linalg.norm(means - lows)) / len(tasks)
    above = float(np.linalg.norm(highs - means)) / len(tasks)
    value = float(means.mean())
    return {"value": value, "low": max(value - below, 0.0), "high": min(value + above, 1.0)}


def mean_estimate(values: Sequence[float]) -> Estimate:
    """The mean of values on any scale, such as rewards, with a bootstrap interval."""
    low, high = bootstrap_interval([values]) if len(set(values)) > 1 else (values[0], values[0])
    return {"value": float(np.mean(values)), "low": float(low), "high": float(high)}


def _of_one_task(values: np.ndarray) -> tuple[float, float, float]:
    mean = values.mean()
    count = len(values)
    if np.isin(values, (0, 1)).all() or np.ptp(values) < 1e-12:
        z = stats.norm.ppf(0.975)
        centre = mean + z**2 / (2 * count)
        margin = z * np.sqrt(mean * (1 - mean) / count + z**2 / (4 * count**2))
        return mean, (centre - margin) / (1 + z**2 / count), (centre + margin) / (1 + z**2 / count)
    return mean, *bootstrap_interval([values])
