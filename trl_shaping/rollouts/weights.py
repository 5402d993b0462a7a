"""The weights of a stock run's rewards. TRL does not log them, but its metrics and its advantages follow from them."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from ..runs.history import History, reward_metric

# A weight is NaN if the log does not settle it.
Weights = dict[str, float]
Floats = NDArray[np.float64]
# This is a relative tolerance, for sums that were taken in float32.
_TOLERANCE = 1e-4


def weights_from_metrics(history: History) -> Weights | None:
    """The logged reward is the weighted sum of the logged means, unless a reward was None for only some rollouts."""
    names = history.reward_names
    total = history["reward"]
    means = np.zeros((len(total.steps), len(names)))
    for column, name in enumerate(names):
        curve = history[reward_metric(name)]
        means[np.isin(total.steps, curve.steps), column] = curve.values[np.isin(curve.steps, total.steps)]
    if not means.any():
        return None
    sizes = np.linalg.norm(means, axis=0) + 1e-30
    inverse = np.linalg.pinv(means / sizes, _TOLERANCE)
    weights = inverse @ total.values / sizes
    # The diagonal is 1 for a reward that no sum of the others imitates, and the trace is the rank.
    settled = np.diag(inverse @ (means / sizes))
    # With no more logs than unknowns, any weights would fit exactly.
    has_spare_log = len(means) > round(settled.sum())
    error = np.abs(means @ weights - total.values).max()
    if not has_spare_log or error > _TOLERANCE * np.abs(total.values).max():
        return None
    return _by_name(names, np.where(settled > 0.999, weights, np.nan))


def weights_from_advantages(names: Sequence[str], groups: Sequence[tuple[Floats, Floats]]) -> Weights | None:
    """The weights relative to the largest. In each group the advantages are the centred sum times some factor.

    TRL logs its rewards before the columns of `log_extra`, so the fewest leading columns that fit are taken.

    Args:
        groups: For each group, its rewards shaped [rollouts, names] with NaN for None, and its advantages.
    """
    centred = []
    unexplained = []
    agreement = np.zeros(len(names))
    for rewards, advantages in groups:
        is_scored = ~np.isnan(rewards).all(1)
        # Two rollouts fit any weights, so they tell us nothing.
        if is_scored.sum() < 3:
            continue
        values = np.nan_to_num(rewards[is_scored])
        values -= values.mean(0)
        length = np.linalg.norm(advantages[is_scored])
        direction = advantages[is_scored] / length if length > 1e-2 else np.zeros(len(values))
        centred.append(values)
        unexplained.append(values - np.outer(direction, direction @ values))
        agreement += direction @ values
    if not centred:
        return None
    sizes = np.linalg.norm(np.concatenate(centred), axis=0)
    varying = np.flatnonzero(sizes > 1e-6)
    residuals = np.concatenate(unexplained)[:, varying] / sizes[varying]
    for count in range(1, len(varying) + 1):
        columns = varying[:count]
        # The best weights leave the least unexplained, so they are the eigenvector of the smallest eigenvalue.
        errors, vectors = np.linalg.eigh(residuals[:, :count].T @ residuals[:, :count])
        fitted = vectors[:, 0] / sizes[columns]
        sign = agreement[columns] @ fitted
        if errors[0] < _TOLERANCE**2 * 100 and abs(sign) > _TOLERANCE:
            weights = np.where(sizes > 1e-6, 0.0, np.nan)
            weights[columns] = np.sign(sign) * fitted / np.abs(fitted).max()
            return _by_name(names, weights)
    return None


def _by_name(names: Sequence[str], weights: Floats) -> Weights:
    """The weights by name. They are rounded, so that 0.3 does not come out as 0.29999998."""
    largest = np.nanmax(np.abs(weights), initial=0)
    decimals = 4 - math.floor(math.log10(largest * 1.001)) if largest else 0
    return {name: round(weight, decimals) + 0.0 for name, weight in zip(names, weights.tolist(), strict=True)}
