"""`trl-shaping compare`."""

import argparse
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from .._utils.files import atomic_write, require_writable
from .sweep import add_plan_flags

_LEGEND = """Scores are in per cent, as the mean ± the standard deviation over seeds. A difference is from the baseline.
Its 95% intervals are paired: a bootstrap over the questions with these seeds, and Student's t over the seeds with these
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

    sources, shows_training, plot = (options.pop(name) for name in ("sources", "training", "plot"))
    if plot:
        require_writable(plot.parent)
    if len(sources) > 1:
        options["baseline"] = options["baseline"] or (sources[0].parent if sources[0].is_file() else sources[0])
    table = compare(sources if len(sources) > 1 else sources[0], **{k: v for k, v in options.items() if v})
    for (task, metric), rows in table.groupby(["task", "metric"], sort=False):
        header = ["Setting", "Seeds", "Score", "Difference", "Over questions", "Over seeds"]
        scale = ", times 100" if metric in MEANS else ""
        print(f"{task}: {metric}{scale}\n\n{_markdown([header, *map(_cells, rows.itertuples())])}\n")
    print(_LEGEND)
    if shows_training:
        means = training_means(table.attrs["runs"])
        lines = [
            [name, *(_number("{:.2f}", by_seed[c].mean()) + _number(" ± {:.2f}", by_seed[c].std()) for c in by_seed)]
            for name, by_seed in means.groupby(level=0, sort=False)
        ]
        print(f"\nIn training, as means over the logged steps\n\n{_markdown([['Setting', *means], *lines])}")
    if plot:
        with atomic_write(plot) as unfinished:
            plot_differences(table).savefig(unfinished)


def _cells(row: Any) -> list[str]:
    ends = ((row.questions_low, row.questions_high), (row.seeds_low, row.seeds_high))
    intervals = [_number("{:+.1f}", 100 * low) + _number(" to {:+.1f}", 100 * high) for low, high in ends]
    score = f"{100 * row.score:.1f}" + _number(" ± {:.1f}", 100 * row.std)
    return [row.setting, str(row.seeds), score, _number("{:+.1f}", 100 * row.difference), *intervals]


def _number(template: str, value: float) -> str:
    return "" if math.isnan(value) else template.format(value)


def _markdown(rows: list[list[str]]) -> str:
    """A table that also reads well in a terminal."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [rows[0], ["-" * width for width in widths], *rows[1:]]
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)
