"""Whether the runs can be told apart, in words."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import stats

from ..._utils.intervals import Interval, t_interval
from ...evaluation.comparing import Labels, baseline_of, label_names
from ...evaluation.differences import Summary, Values, summarise
from .scores import HeldOut, last_shares
from .seeds import Seeds

IN_TRAINING = "accuracy in training"


class Measure(NamedTuple):
    """Runs are compared only where all three agree."""

    title: str
    is_share: bool = True
    questions: int | None = None


# A measure's values are kept by setting and then by seed.
Scores = dict[Measure, dict[str, dict[int, Values]]]


def scores_by_setting(seeds: Seeds, held_out: HeldOut, ends: Mapping[str, pd.DataFrame]) -> Scores:
    """Each task's first metric, and then the accuracy of the last training groups."""
    places = {}
    for setting, names in seeds.items():
        for seed, name in names.items():
            places[name] = (setting, seed)
    found = []
    for task, rows in held_out.tasks.items():
        for row in rows:
            measure = Measure(f"{row['metric'].replace('_', ' ')} on {task}", row["metric"] != "reward", row["asked"])
            found.append((measure, row["run"], row["values"]))
    found += [(Measure(IN_TRAINING), name, [last_shares(groups)]) for name, groups in ends.items() if len(groups)]
    scores: Scores = defaultdict(lambda: defaultdict(dict))
    for measure, name, values in found:
        setting, seed = places[name]
        scores[measure][setting].setdefault(seed, values)
    return scores


def told_apart(seeds: Seeds, scores: Scores) -> Iterator[str]:
    """Each setting against GRPO or else the first: by held-out results if both have them, and otherwise in training."""
    labels: dict[Labels, str] = {tuple(setting.split("/")): setting for setting in seeds}
    grpo = next((label for parts in labels for label in parts if "grpo" in label_names(label)), "")
    for parts, setting in labels.items():
        baseline = labels[baseline_of(parts, labels, grpo) or (parts if grpo in parts else next(iter(labels)))]
        if baseline == setting:
            continue
        shared = [measure for measure in scores if {setting, baseline} <= scores[measure].keys()]
        if not shared:
            yield f"{setting} and {baseline} cannot be compared, since they have no score in common."
        for measure in [measure for measure in shared if measure.title != IN_TRAINING] or shared:
            yield _sentence(setting, baseline, measure, scores[measure][setting], scores[measure][baseline])


def _sentence(name: str, baseline: str, measure: Measure, ours: dict[int, Values], theirs: dict[int, Values]) -> str:
    paired = len(ours.keys() & theirs.keys())
    # With too few seeds to pair, one run stands for each setting.
    if paired < 2:
        seed = min(ours.keys() & theirs.keys(), default=None)
        ours = {0: ours[min(ours) if seed is None else seed]}
        theirs = {0: theirs[min(theirs) if seed is None else seed]}
    if measure.title != IN_TRAINING:
        summary = summarise(ours, theirs)
        gap = summary.difference
        interval = summary.over_seeds or summary.over_questions
        unit = "questions"
    else:
        # In training each run met other groups, so the groups do not pair.
        summary = _of_means(ours, theirs)
        gap = summary.difference
        interval = summary.over_seeds or _welch(ours[0][0], theirs[0][0])
        unit = "groups"
    if gap is None or interval is None:
        return f"{name} and {baseline} have too few groups to be told apart by {measure.title}."
    scale, digits, points = (100, 1, " points") if measure.is_share else (1, 2, "")
    difference, low, high = (f"{scale * value:+.{digits}f}" for value in (gap, *interval))
    if interval[0] > 0:
        verdict = "is above"
    elif interval[1] < 0:
        verdict = "is below"
    else:
        verdict = "cannot be told apart from"
    over = f"{paired} paired seeds." if paired > 1 else f"{unit}. That is one run of each, and another seed may differ."
    return (
        f"{name} {verdict} {baseline} in {measure.title}. The difference is {difference}{points}, with a 95% interval "
        f"of {low} to {high} over {over}"
    )


def _of_means(*settings: dict[int, Values]) -> Summary:
    return summarise(*({seed: [values[0].mean(keepdims=True)] for seed, values in runs.items()} for runs in settings))


def _welch(ours: np.ndarray, theirs: np.ndarray) -> Interval | None:
    if min(len(ours), len(theirs)) < 8:
        return None
    error = np.hypot(stats.sem(ours), stats.sem(theirs))
    return t_interval(ours.mean() - theirs.mean(), error, min(len(ours), len(theirs)))
