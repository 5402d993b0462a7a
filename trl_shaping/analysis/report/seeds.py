"""Runs that differ only in their seed, as a sweep lays them out."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping

import pandas as pd

from ...rollouts.run import Run

# This gives a run's name by its setting and its seed. A run on its own has the seed 0.
Seeds = Mapping[str, Mapping[int, str]]


def seeds_together(runs: Mapping[str, Run]) -> Seeds:
    settings: dict[str, dict[int, str]] = defaultdict(dict)
    for name, run in runs.items():
        match = re.fullmatch(r"(?:(.*)/)?seed-(\d+)", name)
        if match:
            settings[match[1] or run.path.parent.name][int(match[2])] = name
        else:
            settings[name][0] = name
    return {setting: dict(sorted(names.items())) for setting, names in settings.items()}


def over_seeds(lines: Iterable[pd.Series]) -> pd.DataFrame:
    """The `mean`, `min` and `max` at each point."""
    table = pd.concat(lines, axis=1).sort_index().dropna(how="all")
    return pd.DataFrame({"mean": table.mean(axis=1), "min": table.min(axis=1), "max": table.max(axis=1)})
