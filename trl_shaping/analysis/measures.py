"""A run's curves and tables. Each reads only the few columns of numbers that it needs."""

import math
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import pandas as pd

from .._utils.errors import InputError, require_known
from ..rollouts.log import FOLDER, REWARD_PREFIX
from ..rollouts.opening import open_run
from ..rollouts.run import PathLike, Run
from ..runs.history import LENGTH, reward_metric

# `set_correctness_reward` gives this for a strict subset of the gold.
_PARTIAL = -0.5
_FROM_HEADER = {"shaping/k_eff": "k_eff", "shaping/coverage": "coverage", "ears/alpha": "alpha"}
_FROM_TRL = {
    "reward": "reward",
    LENGTH: "length",
    "entropy": "entropy",
    "kl": "kl",
    "grad_norm": "grad_norm",
    "eval_rewards/exact_set_reward/mean": "test_exact_match",
    "eval_reward": "test_reward",
}


def curves(run: PathLike | Run, source: str | None = None) -> pd.DataFrame:
    """Means by step of reward, accuracy, uncertainty, length, k_eff, coverage and alpha, as far as the run has them.

    Each of several rewards has a column `rewards/<name>`. If the run saved TRL's metrics, these add the entropy, `kl`,
    `grad_norm`, the reward and exact match in evaluation, and whatever the rollouts lack.

    Args:
        run: A run's `output_dir`, or anything else that `diagnose` reads.
        source: Average only the rollouts of this source.
    """
    tables = curves_by_source(open_run(run))
    if source is not None:
        require_known("source", source, list(filter(None, tables)))
    return tables[source]


def curves_by_source(run: Run) -> dict[str | None, pd.DataFrame]:
    """The curves of each source, and under None those of the whole run."""
    sums = defaultdict(list)
    counts = defaultdict(list)
    for batch in run.batches("Averaging"):
        values = {name: batch.grouped(name) for name in ("reward", "uncertainty", "length")}
        values["accuracy"] = batch.judged()[1]
        if len(batch.reward_names) > 1:
            values |= {REWARD_PREFIX + name: batch.grouped(REWARD_PREFIX + name) for name in batch.reward_names}
        parts = {}
        for name_of_source, groups in batch.by_source().items():
            parts[name_of_source] = {name: column[groups] for name, column in values.items()}
        values |= {name: np.array(batch.header.metrics.get(key), float) for key, name in _FROM_HEADER.items()}
        for source, part in [(None, values), *parts.items()]:
            sums[source].append({"step": batch.step} | {name: np.nansum(part[name], dtype=float) for name in part})
            counts[source].append({"step": batch.step} | {name: np.sum(~np.isnan(part[name])) for name in part})
    tables: dict[str | None, pd.DataFrame] = {}
    for source in [None, *sorted(filter(None, sums))]:
        means = _sum_by_step(sums[source]) / _sum_by_step(counts[source])
        tables[source] = means.dropna(axis=1, how="all")
    from_trl = _trl_log(run).drop(columns=list(tables[None]), errors="ignore")
    whole = pd.concat([tables[None], from_trl], axis=1).sort_index().dropna(axis=1, how="all")
    return tables | {None: whole.set_axis(whole.index.astype(int))}


def _sum_by_step(rows: list[dict[str, float]]) -> pd.DataFrame:
    return pd.DataFrame(rows or {"step": []}).groupby("step").sum()


def uncertainty_quantiles(run: PathLike | Run, steps: int = 200) -> pd.DataFrame:
    """The EARS paper's Table 5: the shares of exact, partial and wrong rollouts in each fifth of uncertainty.

    The table is empty if the run has no uncertainty or no correctness reward. `attrs["steps"]` has the first and the
    last step that it covers.

    Args:
        run: The `output_dir` of a run with `log_rollouts`.
        steps: Only the steps before this one count.
    """
    uncertainties = []
    kinds = []
    covered = []
    for batch in open_run(run).batches("Ranking"):
        if batch.step >= steps:
            break
        scores, exact = batch.judged()
        uncertainty = batch.grouped("uncertainty")
        if (known := ~np.isnan(exact + uncertainty)).any():
            uncertainties.append(uncertainty[known])
            kinds.append(np.select([exact == 1, scores == _PARTIAL], [0, 1], 2)[known].astype(np.int8))
            covered.append(batch.step)
    names = ["exact", "partial", "wrong"]
    count = sum(map(len, kinds))
    if count < 5:
        return pd.DataFrame(columns=[*names, "rollouts"])
    ordered = np.concatenate(kinds)[np.concatenate(uncertainties).argsort(kind="stable")]
    fifths = np.split(ordered, [math.ceil(count * fifth / 5) for fifth in range(1, 5)])
    labels = pd.Index([f"{20 * i}% to {20 * i + 20}%" for i in range(5)], name="uncertainty")
    table = pd.DataFrame([np.bincount(fifth, minlength=3) / len(fifth) for fifth in fifths], labels, names)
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
    # This imports torch, which `curves` must be able to do without.
    from ..evaluation.metrics.pass_at_k import pass_chances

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
        np.stack(np.broadcast_arrays(batch.step, batch.group_size, batch.judged()[1].sum(1)), axis=1)
        for batch in run.batches("Counting")
    ]
    groups = np.concatenate([np.empty((0, 3)), *parts])
    return pd.DataFrame(groups[int(len(groups) * (1 - share)) :], columns=["step", "rollouts", "right"]).dropna()


def training_means(runs: Iterable[tuple[str, PathLike]]) -> pd.DataFrame:
    """A row for each named run that has a rollout log, with its means over the logged steps."""
    logged = [(name, curves(run).mean()) for name, run in runs if (Path(run) / FOLDER).is_dir()]
    means = pd.DataFrame([row for _, row in logged], index=[name for name, _ in logged])
    return means.reindex(columns=["k_eff", "coverage", "uncertainty", "length"])


def _trl_log(run: Run) -> pd.DataFrame:
    names = dict(_FROM_TRL)
    if len(run.history.reward_names) > 1:
        names |= {reward_metric(name): REWARD_PREFIX + name for name in run.history.reward_names}
    columns = {}
    for metric, name in names.items():
        steps, values = run.history[metric]
        # TRL logs a step once it is taken, and the rollout log counts the steps before it.
        columns[name] = pd.Series(values, steps if metric.startswith("eval_") else steps - 1)
    return pd.DataFrame(columns).rename_axis("step")
