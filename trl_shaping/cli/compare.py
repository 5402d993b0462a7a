"""`trl-shaping compare`."""

import argparse
import math
import sys
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from .._names import InputError, require_known
from .._rollout_log import FOLDER
from ..analysis import curves
from ..analysis.plots import plot_differences
from ..evaluation.comparison import Interval, Summary, Values, columns_of, require_same_questions, summarise
from ..evaluation.results import RESULTS_FILE, read_results
from .sweep_plan import add_plan_flags, read_plan

Labels = tuple[str, ...]
Column = tuple[str, str]
_TRAINING = ("k_eff", "coverage", "uncertainty", "length")
_LEGEND = """Scores are in per cent, as the mean ± the standard deviation over seeds. A difference is from the baseline.
Its 95% intervals are paired: a bootstrap over the questions with these seeds, and Student's t over the seeds with these
questions. Neither is corrected for the number of comparisons."""


class Evaluated(NamedTuple):
    labels: Labels
    seed: int
    evaluation: Path
    run: Path


def run(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser("trl-shaping compare", allow_abbrev=False)
    parser.add_argument("sources", nargs="+", type=Path)
    add_plan_flags(parser)
    parser.add_argument("--baseline")
    parser.add_argument("--metrics", nargs="+")
    parser.add_argument("--training", action="store_true")
    parser.add_argument("--plot", type=Path)
    options = parser.parse_args(arguments)
    evaluated, baseline = _find(options)
    if options.baseline:
        require_known("baseline", options.baseline, sorted({label for one in evaluated for label in one.labels}))
    results = {one.evaluation: read_results(one.evaluation) for one in evaluated}
    require_same_questions(results)

    scores: dict[Column, dict[Labels, dict[int, Values]]] = defaultdict(lambda: defaultdict(dict))
    for one in evaluated:
        for column, values in columns_of(results[one.evaluation]).items():
            scores[column][one.labels][one.seed] = values
    for metric in options.metrics or ():
        require_known("metric", metric, sorted({metric for _, metric in scores}))
    summaries = {
        column: _summaries(scores[column], options.baseline or baseline) for column in _shown(scores, options.metrics)
    }
    for (task, metric), rows in summaries.items():
        header = ["Setting", "Seeds", "Score", "Difference", "Over questions", "Over seeds"]
        print(f"{task}: {metric}\n\n{_table([header, *(_cells(name, row) for name, row in rows.items())])}\n")
    print(_LEGEND)
    if options.training:
        print(f"\nIn training, as means over the logged steps\n\n{_training_table(evaluated)}")
    if options.plot:
        options.plot.parent.mkdir(parents=True, exist_ok=True)
        plot_differences({f"{task}: {metric}": rows for (task, metric), rows in summaries.items()}).savefig(
            options.plot
        )


def _find(options: argparse.Namespace) -> tuple[list[Evaluated], str]:
    """The evaluations that are finished, and the default baseline's label."""
    if not options.sources[0].is_file() or options.sources[0].name == RESULTS_FILE:
        folders = [path.parent if path.is_file() else path for path in options.sources]
        return [Evaluated((str(folder),), 0, folder, folder.parent) for folder in folders], str(folders[0])
    if len(options.sources) > 1:
        raise InputError("Give one sweep's config, or the output folders of `eval`.")
    plan = read_plan(options.sources[0], options)
    planned = [
        Evaluated(one.labels, one.seed, job.folder, one.folder)
        for one in plan.runs
        for job in one.jobs
        if job.command == "eval"
    ]
    finished = [one for one in planned if (one.evaluation / RESULTS_FILE).exists()]
    if not finished:
        raise InputError(f"No run of '{options.sources[0]}' has been evaluated.")
    if missing := [str(one.run) for one in planned if one not in finished]:
        print(f"Left out, since they are not evaluated: {', '.join(missing)}\n", file=sys.stderr)
    return finished, plan.baseline


def _shown(columns: Iterable[Column], metrics: Sequence[str] | None) -> list[Column]:
    """By default each task's first metric, F1, and the highest Pass@k."""
    columns = list(columns)
    if metrics:
        return [column for column in columns if column[1] in metrics]
    shown = []
    for task in dict.fromkeys(task for task, _ in columns):
        own = [metric for name, metric in columns if name == task]
        shown += [(task, metric) for metric in dict.fromkeys([own[0], *(m for m in own if m == "f1"), own[-1]])]
    return shown


def _summaries(scores: Mapping[Labels, Mapping[int, Values]], baseline: str) -> dict[str, Summary]:
    """A setting's baseline is the one with that label whose other labels, such as the model, it shares."""
    shared = set.intersection(*map(set, scores)) if len(scores) > 1 else set()
    summaries = {}
    for labels, own in scores.items():
        matches = [other for other in scores if baseline in other and set(other) - {baseline} <= set(labels)]
        against = max((other for other in matches if other != labels), key=len, default=None)
        name = " ".join(label for label in labels if label not in shared) or " ".join(labels)
        summaries[name] = summarise(own, None if against is None else scores[against])
    return summaries


def _cells(name: str, row: Summary) -> list[str]:
    def interval(ends: Interval | None) -> str:
        return "" if ends is None else f"{100 * ends[0]:+.1f} to {100 * ends[1]:+.1f}"

    score = f"{100 * row.mean:.1f}" + ("" if row.spread is None else f" ± {100 * row.spread:.1f}")
    difference = "" if row.difference is None else f"{100 * row.difference:+.1f}"
    return [name, str(row.seeds), score, difference, interval(row.over_questions), interval(row.over_seeds)]


def _training_table(evaluated: Sequence[Evaluated]) -> str:
    means: dict[Labels, list[Any]] = defaultdict(list)
    for one in evaluated:
        if (one.run / FOLDER).is_dir():
            means[one.labels].append(curves(one.run).reindex(columns=_TRAINING).mean().to_numpy())

    def cell(values: Any) -> str:
        spread = f" ± {np.std(values, ddof=1):.2f}" if len(values) > 1 else ""
        return "" if math.isnan(values.mean()) else f"{values.mean():.2f}{spread}"

    rows = [[" ".join(labels), *map(cell, np.array(own).T)] for labels, own in means.items()]
    return _table([["Setting", *_TRAINING], *rows])


def _table(rows: list[list[str]]) -> str:
    """Markdown, which also reads well in a terminal."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [rows[0], ["-" * width for width in widths], *rows[1:]]
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)
