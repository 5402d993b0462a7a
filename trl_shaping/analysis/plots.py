"""Plots across runs. Each returns a matplotlib `Figure`."""

import math
from collections.abc import Iterable
from typing import Any

import matplotlib
import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from ..evaluation.results import MEANS
from ..rollouts.opening import Runs, open_runs
from .measures import curves, pass_at_k

CURVE_TITLES = {
    "reward": "Reward before shaping",
    "accuracy": "Accuracy",
    "test_exact_match": "Exact match in evaluation",
    "test_reward": "Reward in evaluation",
    "entropy": "Entropy (TRL's log)",
    "kl": "KL from the reference model",
    "grad_norm": "Gradient norm",
    "uncertainty": "Uncertainty (top-k entropy)",
    "length": "Length (tokens)",
    "k_eff": "K_eff",
    "coverage": "Coverage@N",
    "alpha": "EARS's α",
}


def plot_curves(runs: Runs, points: int = 25) -> Figure:
    """Draw training curves with matplotlib, in a panel for each measure that any of the runs has.

    Args:
        runs: The `output_dir` of a run with `log_rollouts`, a list of them, or a mapping of names to them.
        points: A longer curve is averaged down to this many points.

    Examples:
        >>> plot_curves(["runs/grpo", "runs/ears"]).savefig("curves.png")
    """
    tables = {name: curves(run) for name, run in open_runs(runs).items()}
    measures = [measure for measure in CURVE_TITLES if any(measure in table for table in tables.values())]
    width = 4 if len(measures) in (4, 7, 8) else min(len(measures), 3)
    height = math.ceil(len(measures) / width)
    figure = Figure(figsize=(3.2 * width, 2.4 * height + 0.25 * math.ceil(len(tables) / 4) + 0.2), layout="constrained")
    first = None
    for place, measure in enumerate(measures, start=1):
        axes = figure.add_subplot(height, width, place, title=CURVE_TITLES[measure], xlabel="Step", sharex=first)
        first = first or axes
        axes.grid(alpha=0.3)
        for number, table in enumerate(tables.values()):
            if measure in table:
                line = averaged(table[measure].dropna(), points)
                axes.plot(line["step"], line[measure], marker="." if len(line) < 10 else None, **_style(number))
    _legend(figure, tables)
    return figure


def plot_pass_at_k(runs: Runs, last_share: float = 0.2) -> Figure:
    """Draw the `pass_at_k` of each run with matplotlib.

    Args:
        runs: The `output_dir` of a run with `log_rollouts`, a list of them, or a mapping of names to them.
        last_share: The share of each log's groups that count, from its end.
    """
    values = {name: pass_at_k(run, last_share) for name, run in open_runs(runs).items()}
    figure = Figure(figsize=(5, 3.2), layout="constrained")
    axes = figure.add_subplot(xlabel="k", ylabel="Pass@k")
    axes.grid(alpha=0.3)
    for number, line in enumerate(values.values()):
        axes.plot(line.index, line.to_numpy(), marker=".", **_style(number))
    _legend(figure, values)
    return figure


def averaged(line: pd.Series | pd.DataFrame, points: int) -> pd.DataFrame:
    return line.reset_index().groupby(np.arange(len(line)) * points // max(len(line), 1)).mean()


def _style(number: int) -> dict[str, Any]:
    return {"color": matplotlib.colormaps["tab10"](number % 10), "linestyle": ("-", "--", ":", "-.")[number // 10 % 4]}


def _legend(figure: Figure, names: Iterable[str]) -> None:
    # matplotlib would read "$" as maths, and would hide a label that starts with an underscore.
    labels = [" " + name.replace("$", r"\$") for name in names]
    lines = [Line2D([], [], **_style(number)) for number in range(len(labels))]
    figure.legend(lines, labels, loc="outside lower center", ncols=min(len(labels), 4), frameon=False)


def plot_differences(comparison: pd.DataFrame) -> Figure:
    """Each setting's difference from its baseline, with both intervals, from the table that `compare` returns."""
    names = list(comparison.dropna(subset="difference")["setting"].unique())
    panels = comparison.groupby(["task", "metric"], sort=False)
    figure = Figure(figsize=(2 + 2.6 * len(panels), 1.4 + 0.24 * len(names)), layout="constrained")
    all_axes = figure.subplots(1, len(panels), sharey=True, squeeze=False)[0]
    for axes, ((task, metric), rows) in zip(all_axes, panels, strict=True):
        # A share is drawn in points. A mean, such as the number of turns, is drawn as it is.
        is_share = metric not in MEANS
        points = (100 if is_share else 1) * rows.set_index("setting").reindex(names).select_dtypes("number")
        for over, width, colour in (("questions", 6, "0.8"), ("seeds", 1.5, "C0")):
            axes.hlines(range(len(names)), points[f"{over}_low"], points[f"{over}_high"], color=colour, linewidth=width)
        axes.plot(points["difference"], range(len(names)), "o", color="C0", markersize=4)
        axes.axvline(0, color="0.3", linewidth=0.8)
        axes.set_title(f"{task}: {metric}{', in points' if is_share else ''}", fontsize=10)
        axes.set(yticks=range(len(names)), yticklabels=names, ylim=(len(names) - 0.4, -0.6))
        axes.grid(alpha=0.3)
    figure.supxlabel("Above the baseline. 95% intervals over seeds (blue) and over questions (grey)", fontsize=10)
    return figure
