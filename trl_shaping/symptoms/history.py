"""Counts from TRL's logged metrics, for what a log of rollouts lacks."""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import pandas as pd

from ..rollouts.correctness import find_correctness, guessed_roles

FEWEST = 32  # groups, rollouts or pairs that a figure must rest on. One of TRL's logged means counts as this many
# For each unit, its count and TRL's metric.
_METRICS = {
    "with_cap": ("at_cap", "completions/clipped_ratio"),
    "sampled": ("length", "completions/mean_length"),
    "with_entropy": ("entropy", "entropy"),
    "with_sampler": ("sampler_gap", "sampling/sampling_logp_difference/mean"),
}


def history_counts(history: Sequence[Mapping[str, Any]], known_units: Collection[str]) -> pd.DataFrame:
    """A row for each of TRL's logs of training, without the units that the rollouts have given."""
    logs = pd.DataFrame([log for log in history if "reward" in log]).apply(pd.to_numeric, errors="coerce")
    counts: dict[str, Any] = {}
    for unit, (count, metric) in _METRICS.items():
        if metric in logs and unit not in known_units:
            counts |= {unit: logs[metric].notna(), count: logs[metric]}
    if "length" in counts:  # the logs have no spread over groups, so the steps from log to log stand in for it
        counts["length_squared"] = counts["length"] ** 2 + FEWEST * (counts["length"].diff() ** 2).mean() / 2
    if "rollouts" not in known_units:
        names = [match[1] for key in logs if (match := re.fullmatch(r"rewards/(.+)/mean", str(key)))]
        for name in names:
            mean, std = (logs.get(f"rewards/{name}/{statistic}", logs["reward"]) for statistic in ("mean", "std"))
            counts |= {f"due/{name}": logs.index >= 0, f"given/{name}": mean.notna(), f"varied/{name}": std > 0}
        if rule := find_correctness(dict.fromkeys(names, 1.0), guessed_roles(names)):
            mean = logs[f"rewards/{rule.rewards[0]}/mean"]
            counts |= {"judged": mean.notna(), "right": mean.clip(0, 1)}
    return FEWEST * pd.DataFrame(counts, dtype=float)
