"""The two kinds of 95% confidence interval that evaluation, scorecards and the report share."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

# scipy.stats would take most of a second to import.
from scipy.special import stdtrit

Interval = tuple[float, float]
_RESAMPLES = 2000


def t_interval(mean: Any, standard_error: Any, count: Any) -> tuple[Any, Any]:
    """Student's interval for a mean of `count` values. It takes numbers or arrays."""
    margin = stdtrit(count - 1, 0.975) * standard_error
    return mean - margin, mean + margin


def bootstrap_interval(tasks: Sequence[ArrayLike]) -> Interval:
    """A seeded percentile bootstrap of the mean of the tasks' means. Values are drawn within each task."""
    rng = np.random.default_rng(0)
    means = []
    for task in map(np.asarray, tasks):
        # Resamples are drawn 100 at a time, so that a large task needs little memory.
        batches = [rng.choice(task, (100, len(task))).mean(1) for _ in range(_RESAMPLES // 100)]
        means.append(np.concatenate(batches))
    low, high = np.quantile(np.mean(means, axis=0), (0.025, 0.975))
    return float(low), float(high)
