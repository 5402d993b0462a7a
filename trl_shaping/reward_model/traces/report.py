"""What became of each request."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from ..._utils.files import write_text_atomically
from .sources import Inquiry

REPORT_FILE = "report.json"
FORMAT_VERSION = 1
_OUTCOMES = ("usable", "empty", "refused", "cut off", "no reply")


def report_outcomes(inquiries: Sequence[Inquiry], folder: Path) -> str:
    """Saves the counts and every problem, and gives the counts as a table."""
    outcomes = {inquiry.name: list(_outcomes(inquiry)) for inquiry in inquiries}
    counts = {name: Counter(row["outcome"] for row in rows) for name, rows in outcomes.items()}
    report = {
        "format_version": FORMAT_VERSION,
        "counts": {name: {outcome: count[outcome] for outcome in _OUTCOMES} for name, count in counts.items()},
        "problems": [row for rows in outcomes.values() for row in rows if row["outcome"] != "usable"],
    }
    if answered_by := {inquiry.name: models for inquiry in inquiries if (models := _models(inquiry))}:
        report["answered_by"] = answered_by
    write_text_atomically(folder / REPORT_FILE, json.dumps(report, indent=1, ensure_ascii=False) + "\n")
    width = max(map(len, counts))
    lines = [("", _OUTCOMES), *((name, [count[outcome] for outcome in _OUTCOMES]) for name, count in counts.items())]
    return "\n".join(f"{name:<{width}}" + "".join(f"{cell:>10}" for cell in cells) for name, cells in lines)


def _outcomes(inquiry: Inquiry) -> Iterator[dict[str, str | None]]:
    for request in inquiry.requests:
        for outcome in [reply.problem or "usable" for reply in inquiry.replies(request)] or ["no reply"]:
            error = inquiry.errors.get(request.key)
            yield {"source": inquiry.name, "question": request.question, "outcome": outcome, "error": error}


def _models(inquiry: Inquiry) -> Counter[str]:
    return Counter(reply.model for request in inquiry.requests for reply in inquiry.replies(request) if reply.model)
