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
from ..._utils.files import require_writable, write_text_atomically
from ...evaluation.differences import summarise
from ...rollouts.log import REWARD_PREFIX
from ...rollouts.opening import Runs, open_runs
from ...rollouts.run import PathLike
from ..diagnosis import diagnose
from ..measures import curves_by_source, last_groups, pass_at_k_of, uncertainty_quantiles
from ..plots import CURVE_TITLES, averaged
from .group_sample import sampled_groups
from .scores import final_accuracy, held_out
from .seeds import Seeds, over_seeds, seeds_together
from .settings import setting_tables
from .verdicts import scores_by_setting, told_apart

# All runs share this many bytes. With Plotly's 4.7 MB, that keeps a page under 10 MB.
_GROUP_BYTES = 4_700_000
_ASSETS = ("page.css", "charts.js", "group_view.js", "groups.js")
_POINTS = 25
_LAST_SHARE = 0.2


def write_report(runs: Runs, output: PathLike, **options: object) -> Path:
    """Write one offline HTML page with runs' scores, settings, curves and troubles, and a browser of their groups.

    Args:
        runs: Anything that `diagnose` reads, a list of such, or a mapping of names to them. A sweep's folder gives
            all its runs, with the seeds together.
        output: A file that ends in .html.
        **options: `correctness_reward`, `correct_threshold`, `columns`, `answer_extractor` and `decimal`, as in
            `diagnose`.

    Examples:
        >>> write_report(["runs/grpo", "runs/ears"], "report.html")
    """
    path = Path(output).expanduser()
    if path.is_dir() or path.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"The report's output must be a file that ends in .html, but got '{output}'.")
    require_writable(path.parent)
    logs = open_runs(runs, **options)
    seeds = seeds_together(logs)
    evaluations = held_out(logs)
    ends = {name: last_groups(run, _LAST_SHARE) for name, run in logs.items()}
    scores = scores_by_setting(seeds, evaluations, ends)
    passes = {}
    for setting, names in seeds.items():
        passes[setting] = over_seeds(pass_at_k_of(ends[name]) for name in names.values())
    pass_table = pd.DataFrame({setting: table["mean"] for setting, table in passes.items()}).T.dropna(how="all")
    charts, smoothing = _charts({name: curves_by_source(run) for name, run in logs.items()}, seeds)
    if not pass_table.empty:
        charts.append({"id": "pass_at_k", "title": "Pass@k", "axis": "k", "lines": list(map(_line, passes.values()))})
    first_seeds = {}
    for names in seeds.values():
        first = next(iter(names.values()))
        first_seeds[first] = logs[first]
    groups = sampled_groups(logs, _GROUP_BYTES // len(logs), _script_json)
    assets = {name: files(__package__).joinpath(name).read_text("utf-8") for name in _ASSETS}
    templates = jinja2.Environment(loader=jinja2.PackageLoader("trl_shaping.analysis", ""), autoescape=True)
    page = templates.get_template("report/page.html").render(
        seeds=seeds,
        has_seeds=len(seeds) < len(logs),
        verdicts=list(told_apart(seeds, scores)),
        summaries={measure: {name: summarise(runs) for name, runs in scores[measure].items()} for measure in scores},
        accuracies={name: final_accuracy(last) for name, last in ends.items()},
        held_out=evaluations,
        settings=setting_tables(logs, seeds),
        charts=charts,
        smoothing=smoothing,
        passes=pass_table[[k for k in pass_table if k & (k - 1) == 0]],
        diagnoses={name: diagnose(run) for name, run in logs.items()},
        quantiles={name: table for name, run in first_seeds.items() if len(table := uncertainty_quantiles(run))},
        assets=assets | {"plotly.js": get_plotlyjs()},
        data=_script_json({"charts": charts, "settings": list(seeds), "runs": groups}),
    )
    write_text_atomically(path, page)
    return path


def _charts(curves: dict[str, dict[str | None, pd.DataFrame]], seeds: Seeds) -> tuple[list[dict[str, Any]], int]:
    """A chart for each measure and source, with a line for each setting, and the most steps that one point averages."""

    def curve(run: str, source: str | None, measure: str) -> pd.Series:
        values = curves[run].get(source, pd.DataFrame()).get(measure, pd.Series(dtype=float))
        return values[values.abs() < math.inf]

    # Each entry has a chart's source, measure, title and id.
    wanted: list[tuple[str | None, str, str, str]] = []
    for measure, title in CURVE_TITLES.items():
        wanted.append((None, measure, title, measure))
    rewards = dict.fromkeys(
        name for tables in curves.values() for name in tables[None] if name.startswith(REWARD_PREFIX)
    )
    for number, measure in enumerate(rewards):
        wanted.insert(1 + number, (None, measure, f"Reward: {measure.removeprefix(REWARD_PREFIX)}", f"part-{number}"))
    for number, source in enumerate(sorted({source for tables in curves.values() for source in tables if source})):
        for measure in ("reward", "accuracy", "length"):
            wanted.append((source, measure, f"{source}: {CURVE_TITLES[measure]}", f"{measure}-{number}"))

    charts = []
    longest = 1
    for place, measure, title, name in wanted:
        tables = [over_seeds(curve(run, place, measure) for run in runs.values()) for runs in seeds.values()]
        if any(map(len, tables)):
            lines = [_line(averaged(table.rename_axis("step"), _POINTS).set_index("step")) for table in tables]
            values = [value for line in lines for value in line["y"] if value > 0]
            # One blow-up would flatten the rest of the curve.
            is_log = measure in ("kl", "grad_norm") and max(values, default=0) > 100 * min(values, default=0)
            charts.append({"id": name, "title": title, "axis": "Step", "lines": lines, "isLog": is_log})
            longest = max(longest, *map(len, tables))
    return charts, math.ceil(longest / _POINTS)


def _line(table: pd.DataFrame) -> dict[str, Any]:
    line = {"x": table.index.tolist(), "y": table["mean"].tolist()}
    if (table["max"] > table["min"]).any():
        line["band"] = table[["min", "max"]].T.to_numpy().tolist()
    return line


def _script_json(data: object) -> str:
    """JSON with no "<", so that no text can close the script element that holds it."""
    return json.dumps(data, ensure_ascii=False, separators=(",", ":")).replace("<", "\\u003c")
