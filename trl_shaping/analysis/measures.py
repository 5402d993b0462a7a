"""A run's curves and tables."""

import json
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from .._utils.errors import InputError
from ..evaluation.metrics.pass_at_k import pass_chances
from ..methods.scores import Correctness
from ..runs.rollout_log import FOLDER, REWARD_PREFIX
from .runs import PathLike, Run, read_run

_NAMED_LIKE_CORRECTNESS = re.compile(r"(?!vane_)(.*_)?(correctness|accuracy)(_.*)?")
_PARTIAL = -0.5  # `set_correctness_reward` for a strict subset of the gold
_FROM_NOTES = {"shaping/k_eff": "k_eff", "shaping/coverage": "coverage", "ears/alpha": "alpha"}
_FROM_TRL = {"entropy": "entropy", "eval_rewards/exact_set_reward/mean": "test_exact_match"}


def curves(run: PathLike | Run) -> pd.DataFrame:
    """Means by step of reward, accuracy, uncertainty, length, k_eff, coverage and alpha, as far as the run has them.

    TRL's entropy, and exact match in evaluation, are added if the run's folder has them in `trainer_state.json`.
    """
    run = read_run(run)
    rows = run.rows[["step", "reward", "uncertainty", "length"]].assign(accuracy=_correctness(run)["exact"])
    steps = rows["step"].to_numpy()
    noted = pd.DataFrame([notes["metrics"] | {"step": steps[part.start]} for part, notes in run.batches])
    noted = noted.reindex(columns=["step", *_FROM_NOTES]).rename(columns=_FROM_NOTES)
    parts = [frame.astype(float).groupby("step").mean() for frame in (rows, noted, _trl_log(run))]
    table = pd.concat(parts, axis=1).sort_index().dropna(axis=1, how="all")
    return table.set_axis(table.index.astype(int))


def uncertainty_quantiles(run: PathLike | Run, steps: int = 200) -> pd.DataFrame:
    """The EARS paper's Table 5: the shares of exact, partial and wrong rollouts in each fifth of uncertainty.

    It covers the first `steps` steps, and is empty if those have no uncertainty or the run has no correctness reward.
    """
    run = read_run(run)
    rows = _correctness(run).assign(uncertainty=run.rows["uncertainty"])
    rows = rows[run.rows["step"] < steps].dropna()
    if len(rows) < 5:
        return pd.DataFrame(columns=["exact", "partial", "wrong", "rollouts"])
    fifth = (rows["uncertainty"].rank(method="first") - 1) * 5 // len(rows)
    exact, partial = rows["exact"] == 1, (rows["score"] == _PARTIAL) & (rows["exact"] == 0)
    table = pd.DataFrame({"exact": exact, "partial": partial, "wrong": ~exact & ~partial}).groupby(fifth).mean()
    labels = [f"{20 * i}% to {20 * i + 20}%" for i in range(5)]
    return table.assign(rollouts=fifth.value_counts()).set_axis(pd.Index(labels, name="uncertainty"))[::-1]


def pass_at_k(run: PathLike | Run, last_share: float = 0.2) -> pd.Series:
    """The unbiased Pass@k of the training groups in the last part of the log. Empty with no correctness reward."""
    if not 0 < last_share <= 1:
        raise InputError(f"last_share must be above 0 and at most 1, but got {last_share}.")
    run = read_run(run)
    exact, groups = _correctness(run)["exact"].to_numpy(), list(run.groups())
    verdicts = [exact[group] for group in groups[int(len(groups) * (1 - last_share)) :]]
    counts = [(len(group), int(group.sum())) for group in verdicts if not np.isnan(group).any()]
    sizes = range(1, min((n for n, _ in counts), default=0) + 1)
    values = {k: np.mean(pass_chances(counts, k)) for k in sizes}
    return pd.Series(values, dtype=float, name="pass@k").rename_axis("k")


def training_means(runs: Iterable[tuple[str, PathLike]]) -> pd.DataFrame:
    """A row for each named run that has a rollout log, with its means over the logged steps."""
    logged = [(name, curves(run).mean()) for name, run in runs if (Path(run) / FOLDER).is_dir()]
    means = pd.DataFrame([own for _, own in logged], index=[name for name, _ in logged])
    return means.reindex(columns=["k_eff", "coverage", "uncertainty", "length"])


def correctness_rule(notes: Mapping[str, Any], reward_names: Iterable[str]) -> Correctness | None:
    """A batch's own rule, or a guess where it names none: in a log of version 1, or if the rule was ambiguous."""
    if notes.get("correctness"):
        return Correctness(**notes["correctness"])
    return next(map(Correctness, filter(_NAMED_LIKE_CORRECTNESS.fullmatch, reward_names)), None)


def _correctness(run: Run) -> pd.DataFrame:
    """Each rollout's `score` from the correctness reward, and `exact`, which is 1 if that reaches the threshold."""
    table = np.full((len(run.rows), 2), np.nan)
    for rows, notes in run.batches:
        if rule := correctness_rule(notes, run.reward_names):
            scores = torch.tensor(run.rows[REWARD_PREFIX + rule.reward].to_numpy()[rows])
            table[rows] = torch.stack([scores, rule.of({rule.reward: scores})], dim=1)
    return pd.DataFrame(table, columns=["score", "exact"])


def _trl_log(run: Run) -> pd.DataFrame:
    history = []
    with suppress(OSError, ValueError, KeyError):
        history = json.loads((run.source / "trainer_state.json").read_bytes())["log_history"]
    # TRL logs a step once it is taken, and the rollout log counts the steps before it.
    logs = [log | {"step": log["step"] - ("entropy" in log)} for log in history]
    return pd.DataFrame(logs).reindex(columns=["step", *_FROM_TRL]).rename(columns=_FROM_TRL).dropna(thresh=2)
