"""How well each run ended: on its last training groups, and on held-out questions."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ..._utils.errors import InputError
from ...evaluation.differences import columns_of
from ...evaluation.intervals import estimate
from ...evaluation.results import MEANS, RESULTS_FILE, read_results
from ...rollouts.run import Run
from ...runs.folder import is_replaced
from ...sampling.checkpoints import weights_fingerprint

_MOST_GROUPS = 1000


class HeldOut(NamedTuple):
    """`tasks` has the rows of each task's table, and `others` the evaluations in a run's folder of other weights."""

    tasks: dict[str, list[dict[str, Any]]]
    others: list[str]


def final_accuracy(groups: pd.DataFrame) -> dict[str, Any] | None:
    """The interval is over groups, since the rollouts of one prompt are not independent."""
    last = groups.tail(_MOST_GROUPS).astype(int)
    if last.empty:
        return None
    counts = {"right": last["right"].sum(), "rollouts": last["rollouts"].sum(), "groups": len(last)}
    return {**estimate(last_shares(groups).tolist()), **counts, "steps": last["step"].iloc[[0, -1]].tolist()}


def last_shares(groups: pd.DataFrame) -> NDArray[np.float64]:
    return np.asarray((groups["right"] / groups["rollouts"]).tail(_MOST_GROUPS))


def held_out(runs: Mapping[str, Run]) -> HeldOut:
    """The results of `eval` that lie in or beside a run's folder, and were made with the weights that it holds."""
    found = HeldOut(defaultdict(list), [])
    read = cache(_summary)
    for name, run in runs.items():
        folder = run.folder
        if folder is None or is_replaced(folder):
            continue
        weights = weights_fingerprint(str(folder))
        for place in _places(folder):
            results = read(place)
            if not results:
                continue
            label = place.relative_to(folder.parent).as_posix()
            is_inside = place.is_relative_to(folder)
            # A copy of a run may have come without its weights.
            is_its_own = results["settings"].get("weights_fingerprint") == weights if weights else is_inside
            if is_its_own:
                for task, summary in results["tasks"].items():
                    found.tasks[task].append(summary | {"run": name, "folder": label, "settings": results["settings"]})
            elif is_inside:
                found.others.append(label)
    return found


def _places(folder: Path) -> Iterator[Path]:
    files = [*folder.glob(f"*/{RESULTS_FILE}"), *folder.parent.glob(f"*/{RESULTS_FILE}")]
    return (file.parent for file in sorted(files))


def _summary(place: Path) -> dict[str, Any] | None:
    # Other programs write files of that name too.
    with suppress(InputError, KeyError):
        results = read_results(place)
        columns = columns_of(results)
        tasks = {}
        for task, summary in results["tasks"].items():
            metric = next(iter(summary["metrics"]))
            questions = results["questions"][task]
            asked = hash((results["settings"].get("temperature"), *((q["question"], q["gold"]) for q in questions)))
            tasks[task] = summary | {"metric": metric, "values": columns[task, metric], "asked": asked, "means": MEANS}
        return {"settings": results["settings"], "tasks": tasks}
    return None
