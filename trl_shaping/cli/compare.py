"""`trl-shaping compare`."""

import argparse
import math
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from .._utils.files import atomic_write, require_writable
from .sweep import add_plan_flags

if TYPE_CHECKING:
    import pandas as pd

_LEGEND = """Scores are the mean ± the standard deviation over seeds. A difference is from the baseline. Its 95%
intervals are paired: a bootstrap over the questions with these seeds, and Student's t over the seeds with these
questions. Neither is corrected for the number of comparisons."""


def run(parser: argparse.ArgumentParser, arguments: Sequence[str]) -> None:
    add = parser.add_argument
    add("sources", nargs="+", type=Path, help="A sweep's config or output_dir, or the output folders of `eval`.")
    add_plan_flags(parser)
    add("--baseline", help="The label to compare with. By default the sweep's, or the first folder.")
    add("--metrics", nargs="+", help="Such as exact_match, f1 or pass@4.")
    add("--training", action="store_true", help="Add K_eff, coverage, uncertainty and length from the rollout logs.")
    add("--plot", type=Path, metavar="FILE", help="Draw the differences in this image.")
    options = vars(parser.parse_args(arguments))
    from ..analysis.measures import training_means
    from ..analysis.plots import plot_differences
    from ..evaluation import compare
    from ..evaluation.results import MEANS

    sources = options.pop("sources")
    shows_training = options.pop("training")
    plot = options.pop("plot")
    if plot:
        require_writable(plot.parent)
    if len(sources) > 1 and not options["baseline"]:
        first = sources[0]
        options["baseline"] = first.parent if first.is_file() else first
    given = {key: value for key, value in options.items() if value}
    table = compare(sources if len(sources) > 1 else sources[0], **given)
    for (task, metric), rows in table.groupby(["task", "metric"], sort=False):
        header = ["Setting", "Seeds", "Score", "Difference", "Over questions", "Over seeds"]
        is_share = metric not in MEANS
        lines = [_cells(row, is_share) for _, row in rows.iterrows()]
        unit = ", in per cent" if is_share else ""
        print(f"{task}: {metric}{unit}\n\n{_markdown([header, *lines])}\n")
    print(_LEGEND)
    if shows_training:
        means = training_means(table.attrs["runs"])
        print(f"\nIn training, as means over the logged steps\n\n{_training_table(means)}")
    if plot:
        with atomic_write(plot) as unfinished:
            plot_differences(table).savefig(unfinished)


def _cells(row: "pd.Series", is_share: bool) -> list[str]:
    """A share is shown in per cent. A mean, such as the number of turns, is shown as it is."""

    scale = 100 if is_share else 1
    digits = 1 if is_share else 3

    def shown(column: str, before: str = "", sign: str = "") -> str:
        value = scale * row[column]
        return "" if math.isnan(value) else f"{before}{value:{sign}.{digits}f}"

    return [
        row["setting"],
        str(row["seeds"]),
        shown("score") + shown("std", " ± "),
        shown("difference", sign="+"),
        shown("questions_low", sign="+") + shown("questions_high", " to ", sign="+"),
        shown("seeds_low", sign="+") + shown("seeds_high", " to ", sign="+"),
    ]


def _training_table(means: "pd.DataFrame") -> str:
    """Each setting's mean and standard deviation over its seeds."""
    rows = [["Setting", *means.columns]]
    for setting, by_seed in means.groupby(level=0, sort=False):
        cells = [setting]
        for _, values in by_seed.items():
            cells.append(_number("{:.2f}", values.mean()) + _number(" ± {:.2f}", values.std()))
        rows.append(cells)
    return _markdown(rows)


def _number(template: str, value: float) -> str:
    """The formatted value, or nothing for a figure that the data does not give."""
    return "" if math.isnan(value) else template.format(value)


def _markdown(rows: list[list[str]]) -> str:
    """A table that also reads well in a terminal."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [rows[0], ["-" * width for width in widths], *rows[1:]]
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)
