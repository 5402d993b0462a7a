"""What became of each request."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from .jobs import Job

REPORT_FILE = "report.json"
FORMAT_VERSION = 1
_OUTCOMES = ("usable", "empty", "refused", "cut off", "no reply")


def write_report(jobs: Sequence[Job], folder: Path) -> str:
    """Saves the counts and every problem, and gives the counts as a table."""
    outcomes = {job.name: list(_outcomes(job)) for job in jobs}
    counts = {name: Counter(row["outcome"] for row in rows) for name, rows in outcomes.items()}
    report = {
        "format_version": FORMAT_VERSION,
        "counts": {name: {outcome: count[outcome] for outcome in _OUTCOMES} for name, count in counts.items()},
        "problems": [row for rows in outcomes.values() for row in rows if row["outcome"] != "usable"],
    }
    (folder / REPORT_FILE).write_text(json.dumps(report, indent=1, ensure_ascii=False) + "\n", encoding="utf-8")
    width = max(map(len, counts))
    lines = [("", _OUTCOMES), *((name, [count[outcome] for outcome in _OUTCOMES]) for name, count in counts.items())]
    return "\n".join(f"{name:<{width}}" + "".join(f"{cell:>10}" for cell in cells) for name, cells in lines)


def _outcomes(job: Job) -> Iterator[dict[str, str | None]]:
    for request in job.requests:
        for outcome in [reply.problem or "usable" for reply in job.replies(request)] or ["no reply"]:
            error = job.errors.get(request.key)
            yield {"source": job.name, "question": request.question, "outcome": outcome, "error": error}
