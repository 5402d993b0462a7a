"""What became of each request."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from ..._utils.files import write_text_atomically
from .providers import Inquiry

REPORT_FILE = "report.json"
FORMAT_VERSION = 1
_OUTCOMES = ("usable", "empty", "refused", "cut off", "no reply")


def report_outcomes(inquiries: Sequence[Inquiry], folder: Path) -> str:
    """Saves the counts and every problem, and gives the counts as a table."""
    counts = {}
    problems = []
    answered_by = {}
    for inquiry in inquiries:
        rows = list(_outcomes(inquiry))
        count = Counter(row["outcome"] for row in rows)
        counts[inquiry.name] = {outcome: count[outcome] for outcome in _OUTCOMES}
        problems += [row for row in rows if row["outcome"] != "usable"]
        models = _models(inquiry)
        if models:
            answered_by[inquiry.name] = models

    report = {"format_version": FORMAT_VERSION, "counts": counts, "problems": problems}
    if answered_by:
        report["answered_by"] = answered_by
    write_text_atomically(folder / REPORT_FILE, json.dumps(report, indent=1, ensure_ascii=False) + "\n")

    width = max(map(len, counts))
    lines = [" " * width + "".join(f"{outcome:>10}" for outcome in _OUTCOMES)]
    for name, by_outcome in counts.items():
        lines.append(f"{name:<{width}}" + "".join(f"{number:>10}" for number in by_outcome.values()))
    return "\n".join(lines)


def _outcomes(inquiry: Inquiry) -> Iterator[dict[str, str | None]]:
    for request in inquiry.requests:
        for outcome in [reply.problem or "usable" for reply in inquiry.replies(request)] or ["no reply"]:
            error = inquiry.errors.get(request.key)
            yield {"source": inquiry.name, "question": request.question, "outcome": outcome, "error": error}


def _models(inquiry: Inquiry) -> Counter[str]:
    models: Counter[str] = Counter()
    for request in inquiry.requests:
        models.update(reply.model for reply in inquiry.replies(request) if reply.model)
    return models
