"""Which reward drives a run: each one's weight, its trend, and its share of what the update sees."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ..rollouts.correctness import NO_REWARD
from ..runs.history import reward_metric
from .observed import Observed
from .trends import early_part, late_part, trend_of


def reward_table(run: Observed) -> pd.DataFrame:
    """A row for each reward. A figure that the log does not support is NaN."""
    names = [name for name in run.weights if name != NO_REWARD]
    table = pd.DataFrame(math.nan, pd.Index(names, name="reward"), ["weight", "early", "late", "share_of_change"])
    has_changed = False
    for name in names:
        curve = run.history[reward_metric(name)]
        table.loc[name, "weight"] = run.weights[name]
        if len(curve.values):
            table.loc[name, ["early", "late"]] = early_part(curve.values).mean(), late_part(curve.values).mean()
        trend = trend_of(curve)
        if trend and run.mean_weight(name) != 0 and (trend.rises or trend.falls):
            has_changed = True

    differences = (table["late"] - table["early"]).fillna(0)
    changes = (differences * list(map(run.mean_weight, names))).where(differences.abs() > 1e-9, 0)
    if has_changed:
        table["share_of_change"] = changes / changes.abs().sum(skipna=False)
    if len(run.counts):
        table = table.join(signal_table(run.counts.sum(), run.weights))
    return table


def signal_counts(
    by_function: Mapping[str, NDArray[Any]], weights: Mapping[str, float], correct: NDArray[Any]
) -> dict[str, float]:
    """Sums of products within groups, which add up over batches. The arrays are shaped [groups, group_size]."""
    is_scored = np.any([~np.isnan(values) for values in by_function.values()], axis=0)
    # TRL counts None as 0, unless every reward gives it.
    parts = {name: _centred(np.nan_to_num(values), is_scored) for name, values in by_function.items()}
    total = np.sum([weights[name] * part for name, part in parts.items()], axis=0)
    counts = {"signal": float(np.sum(total**2))}
    for name, values in by_function.items():
        counts[f"signal/{name}"] = np.sum(weights[name] * parts[name] * total)
        has_both = ~np.isnan(values) & ~np.isnan(correct)
        reward = _centred(values, has_both)
        verdict = _centred(correct, has_both)
        counts[f"with_correct/{name}"] = np.sum(reward * verdict)
        counts[f"reward_spread/{name}"] = np.sum(reward**2)
        counts[f"correct_spread/{name}"] = np.sum(verdict**2)
    return counts


def signal_table(sums: Mapping[str, float], weights: Mapping[str, float]) -> pd.DataFrame:
    """Each reward's `share_of_signal` and `correlation`, from the sums of `signal_counts`."""
    names = [name for name in weights if f"signal/{name}" in sums]
    # An unknown weight does not matter if its reward never differs within a group.
    is_known = all(not math.isnan(weights[name]) or not sums.get(f"varied/{name}") for name in names)
    has_signal = is_known and sums["signal"] > 1e-9
    table = pd.DataFrame(math.nan, names, ["share_of_signal", "correlation"])
    for name in names:
        if has_signal:
            table.loc[name, "share_of_signal"] = sums[f"signal/{name}"] / sums["signal"]
        spreads = sums[f"reward_spread/{name}"] * sums[f"correct_spread/{name}"]
        if spreads > 1e-9:
            table.loc[name, "correlation"] = sums[f"with_correct/{name}"] / math.sqrt(spreads)
    return table


def table_texts(table: pd.DataFrame) -> pd.DataFrame:
    """A table of rewards for people to read, without the columns that are all unknown."""
    texts = {}
    for name in table.columns[table.notna().any()]:
        form = "{:.0%}" if name.startswith("share") else "{:.3g}"
        texts[name.replace("_", " ")] = [
            "?" if math.isnan(value) else form.format(value + 0.0) for value in table[name]
        ]
    return pd.DataFrame(texts, table.index).rename_axis(index=None, columns=table.index.name)


def _centred(values: NDArray[Any], counted: NDArray[Any]) -> NDArray[np.float64]:
    """Less the mean of each group's counted values, and 0 for the others."""
    kept = np.where(counted, values, 0).astype(float)
    means = kept.sum(1, keepdims=True) / np.maximum(counted.sum(1, keepdims=True), 1)
    return np.where(counted, kept - means, 0)
