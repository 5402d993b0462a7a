"""One self-contained HTML page about several runs."""

import base64
import html
import io
import json
import random
from importlib.resources import files
from pathlib import Path
from string import Template
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from .._utils.errors import InputError
from .._utils.files import written_whole
from ..runs.rollout_log import REWARD_PREFIX
from .diagnosis import CAVEAT, diagnose
from .measures import pass_at_k, uncertainty_quantiles
from .plots import plot_curves, plot_pass_at_k
from .runs import PathLike, Run, Runs, read_runs

_BROWSER_BYTES = 7_000_000  # for all runs' groups, which keeps a page under 10 MB
_LONGEST_TEXT = 6000
_NUMBERS = (
    "reward",
    "shaped_reward",
    "uncertainty",
    "outcome_novelty",
    "semantic_novelty",
    "plain_advantage",
    "advantage",
)


def write_report(runs: Runs, output: PathLike) -> Path:
    """Curves, a diagnosis, tables and a browser of groups. `runs` is a path, a list, or paths by name."""
    path = Path(output).expanduser()
    if path.is_dir() or path.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"The report's output must be a file that ends in .html, but got '{output}'.")
    logs = read_runs(runs)
    browser = [_browser_data(name, run, _BROWSER_BYTES // len(logs)) for name, run in logs.items()]
    training = _section("Training", _image(plot_curves(logs), "Curves by step"))
    sections = [training, _diagnoses(logs), _pass_at_k(logs), _quantiles(logs)]
    assets = {name: files(__package__).joinpath(f"report.{name}").read_text("utf-8") for name in ("html", "css", "js")}
    page = Template(assets.pop("html")).substitute(assets, sections="\n".join(sections), data=_json(browser))
    path.parent.mkdir(parents=True, exist_ok=True)
    with written_whole(path) as unfinished:
        unfinished.write_text(page, encoding="utf-8")
    return path


def _diagnoses(logs: dict[str, Run]) -> str:
    parts = []
    for name, run in logs.items():
        diagnosis = diagnose(run.source)
        parts.append(f"<h3>{html.escape(name)}</h3>")
        for finding in diagnosis.found:
            advice = "".join(f"<li>{html.escape(line)}</li>" for line in finding.advice)
            parts.append(f"<p><strong>{finding.title}.</strong> {html.escape(finding.evidence)}</p><ul>{advice}</ul>")
        parts.append(f"<p>{html.escape(diagnosis.summary)}</p>")
    return _section("Diagnosis", f"{''.join(parts)}<p>{CAVEAT}</p>")


def _pass_at_k(logs: dict[str, Run]) -> str:
    table = pd.DataFrame({name: pass_at_k(run) for name, run in logs.items()}).T.dropna(how="all")
    if table.empty:
        return ""
    table = table[[k for k in table if k & (k - 1) == 0]].rename(columns="Pass@{}".format).rename_axis(columns=None)
    note = "<p>Of the training groups in the last fifth of each log.</p>"
    return _section("Pass@k", f'{note}<div class="row">{_image(plot_pass_at_k(logs), "Pass@k")}{_table(table)}</div>')


def _quantiles(logs: dict[str, Run]) -> str:
    tables = {name: table for name, run in logs.items() if not (table := uncertainty_quantiles(run)).empty}
    parts = [
        f"<div><h3>{html.escape(name)}</h3>{_table(table.rename_axis(None))}</div>" for name, table in tables.items()
    ]
    note = "<p>The first 200 steps' rollouts in fifths, from the most uncertain to the least.</p>"
    return _section("Correctness by uncertainty", f'{note}<div class="row">{"".join(parts)}</div>') if parts else ""


def _section(title: str, body: str) -> str:
    return f"<section><h2>{title}</h2>{body}</section>"


def _table(table: pd.DataFrame) -> str:
    return str(table.to_html(float_format="{:.1%}".format, na_rep="", border=0))


def _image(figure: Figure, description: str) -> str:
    svg = io.BytesIO()
    figure.savefig(svg, format="svg", metadata={"Date": None})
    return f'<img alt="{description}" src="data:image/svg+xml;base64,{base64.b64encode(svg.getvalue()).decode()}">'


def _browser_data(name: str, run: Run, budget: int) -> dict[str, Any]:
    """A seeded sample of the groups that fits the budget."""
    groups = list(run.groups())
    rewards = [column for column in run.rows if column.startswith(REWARD_PREFIX)]
    numbers = [column for column in (*rewards, *_NUMBERS) if column in run.rows and run.rows[column].notna().any()]
    numbers += ["trained"] * ("trained" in run.rows and not run.rows["trained"].all())
    columns = {name: run.rows[name].to_numpy() for name in ("step", "group", "prompt", "gold", "completion", "answer")}
    values = run.rows[numbers].to_numpy(dtype=float)
    shown = {}
    for rows in random.Random(0).sample(groups, len(groups)):
        group = {key: int(columns[key][rows.start]) for key in ("step", "group")}
        rollouts = [
            {"completion": _text(text), "answer": _text(answer), "values": [_number(value) for value in own]}
            for text, answer, own in zip(
                columns["completion"][rows], columns["answer"][rows], values[rows], strict=True
            )
        ]
        texts = {key: _text(columns[key][rows.start]) for key in ("prompt", "gold")}
        entry = {**group, **texts, "rollouts": rollouts}
        budget -= len(_json(entry).encode()) + 1
        if budget < 0:
            break
        shown[rows.start] = entry
    return {"name": name, "columns": numbers, "total": len(groups), "groups": [shown[start] for start in sorted(shown)]}


def _text(text: Any) -> str | None:
    if not isinstance(text, str):
        return None
    half, excess = _LONGEST_TEXT // 2, len(text) - _LONGEST_TEXT
    return f"{text[:half]}\n[{excess:,} characters are left out]\n{text[-half:]}" if excess > 0 else text


def _number(value: float) -> float | None:
    return None if pd.isna(value) or abs(value) == float("inf") else round(float(value), 3)


def _json(data: Any) -> str:
    """With no "<", so that no text can close the script element that holds it."""
    return json.dumps(data, ensure_ascii=False, separators=(",", ":")).replace("<", "\\u003c")
