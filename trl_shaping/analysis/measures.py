"""A run's curves and tables. Each reads only the few columns of numbers that it needs."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray

from .._utils.errors import InputError
from ..evaluation.metrics.pass_at_k import pass_chances
from ..methods.scores import Correctness
from ..runs.rollout_log import FOLDER, REWARD_PREFIX, StoredBatch
from .runs import PathLike, Run, open_run

_NAMED_LIKE_CORRECTNESS = re.compile(r"(?!vane_)(.*_)?(correctness|accuracy)(_.*)?")
_PARTIAL = -0.5  # `set_correctness_reward` for a strict subset of the gold
_FROM_NOTES = {"shaping/k_eff": "k_eff", "shaping/coverage": "coverage", "ears/alpha": "alpha"}
_FROM_TRL = {
    "entropy": "entropy",
    "eval_rewards/exact_set_reward/mean": "test_exact_match",
    "eval_reward": "test_reward",
}


def curves(run: PathLike | Run) -> pd.DataFrame:
    """Means by step of reward, accuracy, uncertainty, length, k_eff, coverage and alpha, as far as the run has them.

    TRL's entropy, and the reward and exact match in evaluation, are added if the run's folder has them in
    `trainer_state.json`.

    Args:
        run: The `output_dir` of a run with `log_rollouts`.
    """
    run, sums, counts = open_run(run), [], []
    for batch in run.batches("Averaging"):
        values = {name: batch.grouped(name) for name in ("reward", "uncertainty", "length")}
        values["accuracy"] = correctness_of(batch)[1]
        values |= {name: np.array(batch.notes["metrics"].get(key), float) for key, name in _FROM_NOTES.items()}
        sums.append({"step": batch.step} | {name: np.nansum(own, dtype=float) for name, own in values.items()})
        counts.append({"step": batch.step} | {name: np.sum(~np.isnan(own)) for name, own in values.items()})
    means = pd.DataFrame(sums).groupby("step").sum() / pd.DataFrame(counts).groupby("step").sum()
    table = pd.concat([means, _trl_log(run).groupby("step").mean()], axis=1).sort_index().dropna(axis=1, how="all")
    return table.set_axis(table.index.astype(int))


def uncertainty_quantiles(run: PathLike | Run, steps: int = 200) -> pd.DataFrame:
    """The EARS paper's Table 5: the shares of exact, partial and wrong rollouts in each fifth of uncertainty.

    The table is empty if the run has no uncertainty or no correctness reward. `attrs["steps"]` has the first and the
    last step that it covers.

    Args:
        run: The `output_dir` of a run with `log_rollouts`.
        steps: Only the steps before this one count.
    """
    uncertainties, kinds, covered = [], [], []
    for batch in open_run(run).batches("Ranking"):
        if batch.step >= steps:
            break
        (scores, exact), uncertainty = correctness_of(batch), batch.grouped("uncertainty")
        if (known := ~np.isnan(exact + uncertainty)).any():
            uncertainties.append(uncertainty[known])
            kinds.append(np.select([exact == 1, scores == _PARTIAL], [0, 1], 2)[known].astype(np.int8))
            covered.append(batch.step)
    names, count = ["exact", "partial", "wrong"], sum(map(len, kinds))
    if count < 5:
        return pd.DataFrame(columns=[*names, "rollouts"])
    ordered = np.concatenate(kinds)[np.concatenate(uncertainties).argsort(kind="stable")]
    fifths = np.split(ordered, [-(-count * fifth // 5) for fifth in range(1, 5)])
    labels = pd.Index([f"{20 * i}% to {20 * i + 20}%" for i in range(5)], name="uncertainty")
    table = pd.DataFrame([np.bincount(own, minlength=3) / len(own) for own in fifths], labels, names)
    table.attrs["steps"] = (covered[0], covered[-1])
    return table.assign(rollouts=list(map(len, fifths)))[::-1]


def pass_at_k(run: PathLike | Run, last_share: float = 0.2) -> pd.Series:
    """The unbiased Pass@k of the training groups in the last part of the log. Empty with no correctness reward.

    Args:
        run: The `output_dir` of a run with `log_rollouts`.
        last_share: The share of the log's groups that count, from its end.
    """
    return pass_at_k_of(last_groups(open_run(run), last_share))


def pass_at_k_of(groups: pd.DataFrame) -> pd.Series:
    copies = groups.value_counts(["rollouts", "right"])
    counts = [(int(size), int(right)) for size, right in copies.index]
    sizes = range(1, min((size for size, _ in counts), default=0) + 1)
    values = {k: np.average(pass_chances(counts, k), weights=copies) for k in sizes}
    return pd.Series(values, dtype=float, name="pass@k").rename_axis("k")


def last_groups(run: Run, share: float) -> pd.DataFrame:
    """The `step`, `rollouts` and `right` rollouts of the log's last groups, without those that are not fully judged."""
    if not 0 < share <= 1:
        raise InputError(f"last_share must be above 0 and at most 1, but got {share}.")
    parts = [
        np.stack(np.broadcast_arrays(batch.step, batch.group_size, correctness_of(batch)[1].sum(1)), axis=1)
        for batch in run.batches("Counting")
    ]
    groups = np.concatenate(parts)
    return pd.DataFrame(groups[int(len(groups) * (1 - share)) :], columns=["step", "rollouts", "right"]).dropna()


def training_means(runs: Iterable[tuple[str, PathLike]]) -> pd.DataFrame:
    """A row for each named run that has a rollout log, with its means over the logged steps."""
    logged = [(name, curves(run).mean()) for name, run in runs if (Path(run) / FOLDER).is_dir()]
    means = pd.DataFrame([own for _, own in logged], index=[name for name, _ in logged])
    return means.reindex(columns=["k_eff", "coverage", "uncertainty", "length"])


def correctness_rule(batch: StoredBatch) -> Correctness | None:
    """A batch's own rule, or a guess where it names none: in a log of version 1, or if the rule was ambiguous."""
    if batch.notes.get("correctness"):
        return Correctness(**batch.notes["correctness"])
    return next(map(Correctness, filter(_NAMED_LIKE_CORRECTNESS.fullmatch, batch.reward_names)), None)


def correctness_of(batch: StoredBatch) -> tuple[NDArray[Any], NDArray[Any]]:
    """By group: each rollout's score from the correctness reward, and 1 if that reaches the threshold. Or else NaN."""
    if (rule := correctness_rule(batch)) is None:
        return batch.unknown(), batch.unknown()
    scores = batch.grouped(REWARD_PREFIX + rule.reward)
    return scores, rule.of({rule.reward: torch.tensor(scores)}).numpy()


def _trl_log(run: Run) -> pd.DataFrame:
    # TRL logs a step once it is taken, and the rollout log counts the steps before it.
    logs = [log | {"step": log["step"] - ("entropy" in log)} for log in run.trl_history]
    table = pd.DataFrame(logs).reindex(columns=["step", *_FROM_TRL]).rename(columns=_FROM_TRL)
    return table.dropna(thresh=2).astype(float)
