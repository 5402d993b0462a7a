"""From runs to the page's file."""

import json
import math
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2
import pandas as pd
from plotly.offline import get_plotlyjs

from ..._utils.errors import InputError
from ..._utils.files import require_writable, write_whole_text
from ..diagnosis import CAVEAT, diagnose
from ..measures import curves, last_groups, pass_at_k_of, uncertainty_quantiles
from ..plots import CURVE_TITLES, averaged
from ..runs import PathLike, Runs, open_runs
from .group_sample import sampled_groups
from .scores import final_accuracy, held_out
from .settings import setting_tables

_GROUP_BYTES = 4_700_000  # for all runs. With Plotly's 4.7 MB, this keeps a page under 10 MB
_ASSETS = ("page.css", "charts.js", "group_view.js", "groups.js")
_POINTS = 25
_LAST_SHARE = 0.2


def write_report(runs: Runs, output: PathLike) -> Path:
    """Write one offline HTML page with runs' scores, settings, curves and troubles, and a browser of their groups.

    Args:
        runs: The `output_dir` of a run with `log_rollouts`, a list of them, or a mapping of names to them.
        output: A file that ends in .html.

    Examples:
        >>> write_report(["runs/grpo", "runs/ears"], "report.html")
    """
    path = Path(output).expanduser()
    if path.is_dir() or path.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"The report's output must be a file that ends in .html, but got '{output}'.")
    require_writable(path.parent)
    logs = open_runs(runs)
    ends = {name: last_groups(run, _LAST_SHARE) for name, run in logs.items()}
    passes = {name: pass_at_k_of(groups) for name, groups in ends.items()}
    pass_table = pd.DataFrame(passes).T.dropna(how="all")
    charts, smoothing = _charts({name: curves(run) for name, run in logs.items()})
    if not pass_table.empty:
        lines = [{"x": own.index.tolist(), "y": own.tolist()} for own in passes.values()]
        charts.append({"id": "pass_at_k", "title": "Pass@k", "axis": "k", "lines": lines})
    assets = {name: files(__package__).joinpath(name).read_text("utf-8") for name in _ASSETS}
    template = jinja2.Environment(loader=jinja2.PackageLoader(__package__, ""), autoescape=True).get_template(
        "page.html"
    )
    page = template.render(
        names=list(logs),
        accuracies={name: final_accuracy(groups) for name, groups in ends.items()},
        held_out=held_out(logs),
        settings=setting_tables(logs),
        charts=charts,
        smoothing=smoothing,
        passes=pass_table[[k for k in pass_table if k & (k - 1) == 0]],
        diagnoses={name: diagnose(run) for name, run in logs.items()},
        caveat=CAVEAT,
        quantiles={name: table for name, run in logs.items() if not (table := uncertainty_quantiles(run)).empty},
        assets=assets | {"plotly.js": get_plotlyjs()},
        data=_script_json({"charts": charts, "runs": sampled_groups(logs, _GROUP_BYTES // len(logs), _script_json)}),
    )
    write_whole_text(path, page)
    return path


def _charts(tables: dict[str, pd.DataFrame]) -> tuple[list[dict[str, Any]], int]:
    """A chart for each measure, with a line for each run, and the most steps that one point is the mean of."""
    charts, longest = [], 1
    for measure, title in CURVE_TITLES.items():
        lines = [
            table.get(measure, pd.Series(dtype=float)).loc[lambda v: v.abs() < math.inf] for table in tables.values()
        ]
        if any(map(len, lines)):
            points: list[Any] = [
                averaged(line, _POINTS).to_numpy().T.tolist() if len(line) else [[], []] for line in lines
            ]
            lines_of_points = [{"x": steps, "y": values} for steps, values in points]
            charts.append({"id": measure, "title": title, "axis": "Step", "lines": lines_of_points})
            longest = max(longest, *map(len, lines))
    return charts, math.ceil(longest / _POINTS)


def _script_json(data: Any) -> str:
    """With no "<", so that no text can close the script element that holds it."""
    return json.dumps(data, ensure_ascii=False, separators=(",", ":")).replace("<", "\\u003c")
