"""The `compare` job: finding evaluations, and pairing each setting with its baseline."""

import logging
import os
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from .._utils.errors import InputError, require_known
from .._utils.names import as_list
from ..runs.sweep_plan import read_plan
from .differences import Summary, Values, columns_of, require_same_questions, summarise
from .results import MEANS, RESULTS_FILE, read_results

logger = logging.getLogger(__name__)

Labels = tuple[str, ...]
# A column is named by a task and a metric.
Column = tuple[str, str]


class Evaluated(NamedTuple):
    labels: Labels
    seed: int
    folder: Path


def compare(
    sources: Any = None,
    baseline: str | None = None,
    *,
    metrics: str | Sequence[str] | None = None,
    only: str | Sequence[str] = (),
    set: str | Mapping[str, Any] | None = None,
    dataset_path: str | os.PathLike[str] | None = None,
    **keys: Any,
) -> pd.DataFrame:
    """Each setting's score, and its difference from the baseline with paired 95% intervals.

    Args:
        sources: A sweep, as its config, its `output_dir` or the table that `sweep` returned. Or evaluations, as a list
            or a mapping by name of their folders or of the tables that `evaluate` returned.
        baseline: The label, name or folder to compare with. By default it is the sweep's own, or else "grpo". Where
            none of several evaluations is so named, it is the first.
        metrics: By default each task's first metric, F1, the mean reward, an episode's turns and failed calls, and the
            highest Pass@k.
        only: For a sweep's config, compare only the runs that have these labels.
        set: For a sweep's config, the value that `sweep` was given.
        dataset_path: For a sweep's config, the value that `sweep` was given.
        **keys: For a sweep's config, keys that win over it, such as `output_dir` and `seeds`.

    Returns:
        A row for each task, metric and `setting`, with `seeds`, `score`, `std` over seeds and `difference`. The
        intervals of the difference are `questions_low` to `questions_high`, and `seeds_low` to `seeds_high`.
    """
    is_config = sources is None or _is_sweep_config(sources)
    if not is_config:
        for key in keys.keys() - {"seeds", "output_dir"}:
            require_known("argument", key, ("baseline", "metrics"))
    if is_config:
        plan = read_plan(sources, keys, only, set, dataset_path)
        planned = []
        for run in plan.runs:
            planned += [Evaluated(run.labels, run.seed, job.folder) for job in run.jobs if job.command == "eval"]
        evaluated = _finished(planned)
        default = plan.baseline
    elif isinstance(sources, pd.DataFrame) and "command" in sources:
        rows = sources[sources["command"] == "eval"].itertuples()
        evaluated = _finished(Evaluated(tuple(row.labels), row.seed, Path(row.folder)) for row in rows)
        default = sources.attrs.get("baseline", "grpo")
    else:
        evaluated = _of_folders(sources)
        is_named = any("grpo" in label_names(label) for one in evaluated for label in one.labels)
        default = "grpo" if is_named else evaluated[0].labels[-1]
    if not is_config and (only or set or keys):
        logger.warning("only, set, seeds and output_dir apply to a sweep's config, so they are not used here.")
    baseline_label = _baseline_label(evaluated, str(baseline or default), is_required=baseline is not None)
    results = {one.folder: read_results(one.folder) for one in evaluated}
    require_same_questions(results)

    scores: dict[Column, dict[Labels, dict[int, Values]]] = defaultdict(lambda: defaultdict(dict))
    for one in evaluated:
        for column, values in columns_of(results[one.folder]).items():
            scores[column][one.labels][one.seed] = values
    rows_of_table = []
    for task, metric in _shown(list(scores), as_list(metrics or ())):
        for name, summary in _summaries(scores[task, metric], baseline_label).items():
            rows_of_table.append({"task": task, "metric": metric, "setting": name, **_cells(summary)})
    table = pd.DataFrame(rows_of_table)
    table.attrs["runs"] = [(" ".join(one.labels), str(one.folder.parent)) for one in evaluated]
    return table


def _is_sweep_config(location: object) -> bool:
    if isinstance(location, str | os.PathLike):
        return Path(location).is_file() and Path(location).name != RESULTS_FILE
    return isinstance(location, Mapping) and bool({"grid", "extends"} & location.keys())


def _finished(planned: Iterable[Evaluated]) -> list[Evaluated]:
    is_finished = {one: (one.folder / RESULTS_FILE).exists() for one in planned}
    if not any(is_finished.values()):
        raise InputError("No run of the sweep has been evaluated.")
    missing = [str(one.folder.parent) for one, is_there in is_finished.items() if not is_there]
    if missing:
        logger.warning("Left out, since they are not evaluated: %s", ", ".join(missing))
    return [one for one, is_there in is_finished.items() if is_there]


def _of_folders(sources: Any) -> list[Evaluated]:
    def folder_of(location: Any) -> Path:
        if _is_sweep_config(location):
            raise InputError("Give one sweep's config, or the output folders of `eval`.")
        path = Path(location.attrs["output_dir"] if isinstance(location, pd.DataFrame) else location)
        return path.parent if path.is_file() else path

    if isinstance(sources, Mapping):
        return [Evaluated((str(name),), 0, folder_of(location)) for name, location in sources.items()]
    given = [sources] if isinstance(sources, pd.DataFrame) else as_list(sources or ())
    folders = list(map(folder_of, given))
    if not folders:
        raise InputError("Give a sweep, or the output folders of `eval`.")
    of_a_sweep = sorted(folders[0].glob(f"**/seed-[0-9]*/*/{RESULTS_FILE}")) if len(folders) == 1 else []
    if not of_a_sweep:
        return [Evaluated((str(folder),), 0, folder) for folder in folders]
    evaluated = []
    for file in of_a_sweep:
        *labels, seed, _, _ = file.relative_to(folders[0]).parts
        evaluated.append(Evaluated(tuple(labels), int(seed.removeprefix("seed-")), file.parent))
    return evaluated


def label_names(label: str) -> set[str]:
    """What a label may be called: `method=grpo` and `runs/grpo/eval` both answer to `grpo`."""
    return {label, label.rpartition("=")[2], *Path(label).parts}


def _baseline_label(evaluated: Sequence[Evaluated], name: str, is_required: bool) -> str:
    labels = sorted({label for one in evaluated for label in one.labels})
    found = [label for label in labels if Path(label) == Path(name)]
    if not found:
        found = [label for label in labels if name in label_names(label)]
    if len(found) > 1:
        raise InputError(f"The baseline '{name}' could be {' or '.join(found)}. Name one of them.")
    if is_required and not found:
        require_known("baseline", name, labels)
    if not found:
        logger.warning("No setting is labelled '%s', so there are no differences. Name a baseline.", name)
    return found[0] if found else name


def _shown(columns: Sequence[Column], metrics: Sequence[str]) -> list[Column]:
    for metric in metrics:
        require_known("metric", metric, sorted({metric for _, metric in columns}))
    if metrics:
        return [column for column in columns if column[1] in metrics]
    shown = []
    for task in dict.fromkeys(task for task, _ in columns):
        of_task = [metric for name, metric in columns if name == task]
        highest = [metric for metric in of_task if metric.startswith("pass@")][-1:]
        means = [metric for metric in of_task if metric in ("f1", *MEANS)]
        shown += [(task, metric) for metric in dict.fromkeys([of_task[0], *means, *highest])]
    return shown


def baseline_of(labels: Labels, settings: Iterable[Labels], baseline: str) -> Labels | None:
    """The setting with the baseline's label that shares the other labels, such as the model."""
    matches = [other for other in settings if baseline in other and set(other) - {baseline} <= set(labels)]
    return max((other for other in matches if other != labels), key=len, default=None)


def _summaries(scores: Mapping[Labels, Mapping[int, Values]], baseline: str) -> dict[str, Summary]:
    shared = set.intersection(*map(set, scores)) if len(scores) > 1 else set()
    summaries = {}
    for labels, by_seed in scores.items():
        against = baseline_of(labels, scores, baseline)
        name = " ".join(label for label in labels if label not in shared) or " ".join(labels)
        summaries[name] = summarise(by_seed, None if against is None else scores[against])
    return summaries


def _cells(summary: Summary) -> dict[str, float]:
    cells = {"seeds": summary.seeds, "score": summary.mean, "std": summary.spread, "difference": summary.difference}
    for name, ends in (("questions", summary.over_questions), ("seeds", summary.over_seeds)):
        cells[f"{name}_low"], cells[f"{name}_high"] = ends or (None, None)
    return {name: float("nan") if value is None else value for name, value in cells.items()}
