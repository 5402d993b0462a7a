"""Settings against a baseline, over the same questions and several seeds."""

from collections.abc import Mapping
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import stats

from .._utils.errors import InputError
from .._utils.intervals import Interval, bootstrap_interval, t_interval
from ..answers.choices import gold_choices
from .metrics.pass_at_k import pass_chances
from .metrics.set_match import set_f1
from .results import MEANS, VANE_AVERAGES

# For each task that a column averages, this has a value for each question.
Values = list[NDArray[np.float64]]


class Summary(NamedTuple):
    """A setting's score in one metric. `over_questions` and `over_seeds` are intervals of its `difference`."""

    mean: float
    seeds: int
    spread: float | None
    difference: float | None = None
    over_questions: Interval | None = None
    over_seeds: Interval | None = None


def columns_of(results: Mapping[str, Any]) -> dict[tuple[str, str], Values]:
    """Each question's values, by task and metric, from the content of a results.json."""
    columns: dict[tuple[str, str], Values] = {}
    shares = {}
    for task, questions in results["questions"].items():
        counts = [(len(question["correct"]), sum(question["correct"])) for question in questions]
        shares[task] = np.array([c / n for n, c in counts])
        for metric in results["tasks"][task]["metrics"]:
            if metric == "f1":
                values = np.array([fmean(_f1(answer, q["gold"]) for answer in q["answers"]) for q in questions])
            elif metric in MEANS:
                values = np.array([fmean(value or 0 for value in q[MEANS[metric]]) for q in questions])
            elif metric.startswith("pass@"):
                k = int(metric.removeprefix("pass@"))
                values = np.array(pass_chances(counts, k))
            else:
                values = shares[task]
            columns[task, metric] = [values]
    for name, tasks in VANE_AVERAGES.items():
        if all(task in shares for task in tasks):
            columns[name, "accuracy"] = [shares[task] for task in tasks]
            for metric in [metric for task, metric in columns if task == tasks[0] and metric.startswith("pass@")]:
                if metric != "pass@1" and all((task, metric) in columns for task in tasks):
                    columns[name, metric] = [columns[task, metric][0] for task in tasks]
    return columns


def require_same_questions(results: Mapping[Path, Mapping[str, Any]]) -> None:
    """The keys of `results` are the names to show in an error."""
    first: dict[str, tuple[Path, list[tuple[str, str]]]] = {}
    for name, result in results.items():
        for task, questions in result["questions"].items():
            asked = [(question["question"], question["gold"]) for question in questions]
            if first.setdefault(task, (name, asked))[1] != asked:
                raise InputError(
                    f"'{first[task][0]}' and '{name}' have different questions of {task}, so they do not pair."
                )


def summarise(setting: Mapping[int, Values], baseline: Mapping[int, Values] | None = None) -> Summary:
    """Both mappings have seeds as keys. The difference is over the seeds that both have."""
    scores = {seed: _score(values) for seed, values in setting.items()}
    spread = float(np.std(list(scores.values()), ddof=1)) if len(scores) > 1 else None
    summary = Summary(fmean(scores.values()), len(scores), spread)
    seeds = sorted(setting.keys() & (baseline or {}).keys())
    if baseline is None or not seeds:
        return summary
    by_seed = []
    for seed in seeds:
        by_seed.append([ours - theirs for ours, theirs in zip(setting[seed], baseline[seed], strict=True)])
    gaps = list(map(_score, by_seed))
    over_seeds = None
    if len(gaps) > 1:
        low, high = t_interval(fmean(gaps), stats.sem(gaps), len(gaps))
        over_seeds = (float(low), float(high))
    over_questions = bootstrap_interval([np.mean(task, axis=0) for task in zip(*by_seed, strict=True)])
    return summary._replace(difference=fmean(gaps), over_questions=over_questions, over_seeds=over_seeds)


def _score(values: Values) -> float:
    return fmean(task.mean() for task in values)


def _f1(answer: str | None, gold: str) -> float:
    chosen = set(answer.split(", ") if answer else ())
    wanted = gold_choices(gold)
    return set_f1(chosen, wanted)
