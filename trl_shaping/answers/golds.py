"""Where data sets keep their golds."""

from collections.abc import Mapping
from typing import Any

# The first of these columns that has a value gives the gold.
GOLD_COLUMNS = ("answer", "solution")


def gold_as_text(gold: object) -> str:
    return ", ".join(map(str, gold)) if isinstance(gold, list) else str(gold)


def find_golds(columns: Mapping[str, Any], count: int) -> list[Any]:
    """Each row's `answer`, or failing that its `solution`, or None."""
    golds: list[Any] = [None] * count
    for name in GOLD_COLUMNS:
        if columns.get(name) is None:
            continue
        if isinstance(columns[name], str) or len(columns[name]) != count:
            raise ValueError(f"'{name}' must be a list with one gold for each of the {count} completions.")
        golds = [new if gold is None else gold for gold, new in zip(golds, columns[name], strict=True)]
    return golds
