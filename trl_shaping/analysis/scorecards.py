"""The diagnostic suite's scores: their file, and each method's paired difference from GRPO."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import pandas as pd

from .._utils.errors import InputError, require_column, require_known
from .._utils.files import atomic_write
from .._utils.intervals import t_interval
from ..rollouts.run import PathLike
from ..runs.versions import require_readable
from ..tasks.toy_tasks import SUITE

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FORMAT_VERSION = 1
STUDY = Path(__file__).with_name("study.csv")
START = "start"
BASELINE = "grpo"
KEY = ["method", "task", "seed"]
MEASURES = {
    "accuracy": "accuracy (%)",
    "pass_at_16": "Pass@16 (%)",
    "distinct": "distinct right answers in 16",
    "length": "tokens a completion",
    "sound": "right and sound (%)",
}
COLUMNS = [*KEY, "rollouts", *MEASURES, "at_three_quarters", "k_eff", "coverage", "entropy"]


@dataclass(frozen=True)
class Scorecard:
    """Methods against GRPO on the diagnostic suite. Print it, or call `plot`.

    Attributes:
        scores: A row for each method, task and seed.
        picture: Where the plot was saved, if it was.
    """

    scores: pd.DataFrame
    picture: Path | None = None

    def table(self, measure: str | None = None) -> pd.DataFrame:
        """By task and method: the `mean`, and the `difference` from GRPO with its 95% interval, `low` to `high`.

        `measure` is a column of `scores`, and by default each task's own. The interval is Student's, over the
        differences on the seeds that both have.
        """
        by_task = self.scores.groupby("task")
        tasks = [task for task in SUITE if task in by_task.groups]
        tables = {task: paired_table(by_task.get_group(task), measure or SUITE[task].measure) for task in tasks}
        return pd.concat(tables, names=["task"])

    def plot(self) -> "Figure":
        """A panel for each task, with each method's difference from GRPO and its interval."""
        # matplotlib is imported here, because `diagnose` reads the scores and must start at once.
        from matplotlib.figure import Figure

        table = self.table().drop(START, level="method", errors="ignore")
        tasks = table.index.unique("task")
        methods = self.scores["method"].unique()
        methods = [method for method in methods if method not in (START, BASELINE)]
        figure = Figure(figsize=(3.2 + 2 * len(tasks), 1.6 + 0.24 * len(methods)), layout="constrained")
        for task, axes in zip(tasks, figure.subplots(1, len(tasks), sharey=True, squeeze=False)[0], strict=True):
            for place, row in enumerate(table.loc[task].reindex(methods).itertuples()):
                verdict = verdict_of(task, row.low, row.high)
                colour = {1: "tab:blue", -1: "tab:orange", 0: "0.55"}[verdict]
                axes.plot([row.low, row.high], [place, place], color=colour)
                axes.plot(row.difference, place, "o", color=colour, markersize=4)
            axes.axvline(0, color="black", linewidth=0.8)
            axes.grid(axis="y", color="0.92")
            axes.set_title(f"{task}\nGRPO: {table['mean'].get((task, BASELINE), float('nan')):.1f}", fontsize=10)
            axes.set_xlabel(MEASURES[SUITE[task].measure], fontsize=9)
            axes.set_yticks(range(len(methods)), methods, fontsize=9, parse_math=False)
            axes.set_ylim(max(len(methods), 1) - 0.4, -0.6)
        figure.suptitle("Difference from GRPO, 95% intervals. Blue is better, orange worse.", fontsize=10)
        return figure

    def __str__(self) -> str:
        table = self.table()
        accuracy = self.table("accuracy")
        parts = []
        for task in table.index.unique("task"):
            measure = SUITE[task].measure
            of_task = table.loc[task]
            columns = {
                MEASURES[measure]: of_task["mean"].map("{:.1f}".format),
                "against GRPO": of_task.apply(gap_text, axis=1),
            }
            if measure != "accuracy":
                columns["accuracy against GRPO"] = accuracy.loc[task].apply(gap_text, axis=1)
            parts.append(
                pd.DataFrame(columns | {"seeds": of_task["seeds"]}).rename_axis(index=None, columns=task).to_string()
            )
        legend = "Scores are on held-out prompts. Brackets hold paired 95% intervals over seeds."
        return "\n\n".join([*parts, legend + (f"\nThe picture is {self.picture}" if self.picture else "")])


def read_scorecard(file: PathLike | None = None) -> Scorecard:
    """Read the scores that `scorecard` wrote.

    Args:
        file: A scores.csv. The default is our study of the built-in methods, which comes with the package.

    Examples:
        >>> read_scorecard().table().loc["rare_success"]
    """
    path = Path(file or STUDY).expanduser()
    try:
        scores = pd.read_csv(path, keep_default_na=False, na_values=[""]).dropna(how="all")
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read the scores in '{path}': {error}") from error
    for name in ("format_version", *COLUMNS):
        require_column([name], scores.columns, f"'{path}'")
    has_text = not all(pd.api.types.is_numeric_dtype(scores[name]) for name in ("format_version", *COLUMNS[2:]))
    if has_text or scores[["format_version", *KEY]].isna().any(axis=None):
        raise InputError(f"'{path}' has no scores, or a row with text or a gap where its seed and scores belong.")
    scores = scores.astype({"format_version": int, "seed": int}).reset_index(drop=True)
    for version in scores["format_version"].unique().tolist():
        require_readable(path, version, FORMAT_VERSION)
    for task in scores["task"].unique():
        require_known(f"task in {path}:", task, SUITE)
    if (twice := scores[scores.duplicated(KEY)]).size:
        raise InputError(f"'{path}' has two rows for {', '.join(map(str, twice.iloc[0][KEY]))}. Keep one.")
    return Scorecard(scores[COLUMNS])


def write_scores(path: Path, scores: pd.DataFrame) -> None:
    with atomic_write(path) as unfinished:
        scores[COLUMNS].assign(format_version=FORMAT_VERSION).to_csv(unfinished, index=False, float_format="%g")


def paired_table(scores: pd.DataFrame, measure: str) -> pd.DataFrame:
    """`Scorecard.table` for one task."""
    by_seed = scores.pivot(index="seed", columns="method", values=measure)[scores["method"].unique()]
    gaps = by_seed.sub(by_seed.get(BASELINE, float("nan")), axis=0).drop(columns=BASELINE, errors="ignore")
    low, high = t_interval(gaps.mean(), gaps.sem(), gaps.count())
    columns = {"mean": by_seed.mean(), "difference": gaps.mean(), "low": low, "high": high}
    return pd.DataFrame(columns | {"seeds": by_seed.count()}, by_seed.columns)


def verdict_of(task: str, low: float, high: float) -> int:
    """1 if an interval of the task's measure is wholly better than GRPO, -1 if wholly worse, and otherwise 0."""
    sign = -1 if SUITE[task].measure == "length" else 1
    return sign * (int(low > 0) - int(high < 0))


def gap_text(row: pd.Series) -> str:
    interval = "" if pd.isna(row["low"]) else f" [{row['low']:+.1f}, {row['high']:+.1f}]"
    return "" if pd.isna(row["difference"]) else f"{row['difference']:+.1f}{interval}"
