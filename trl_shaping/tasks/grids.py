"""From the cells of a spreadsheet or a delimited file to a table."""

import logging
import math
import re
from collections.abc import Collection
from contextlib import suppress
from itertools import product
from typing import Any

from .._utils.errors import InputError, suggest
from .table import MAX_COLUMNS, Table, folded

logger = logging.getLogger(__name__)

Record = tuple[int, list[str]]  # the line that a row starts on, and its cells

LINES_TO_SEARCH = 50  # for the header
_LABEL = re.compile(r"[^\W\d]{1,15}(?: [^\W\d]+)?(?: \(.*\))? ?:?")
_NUMBER = re.compile(r"[-+$€£]?[\d.,\s]+[%€]?")


def table_of(rows: list[Record], source: str, delimiter: str = "") -> Table:
    """`rows` are those that are not empty, from the header on. A workbook has no delimiter."""
    (start, header), *records = rows
    if len(header) > MAX_COLUMNS:
        raise InputError(f"'{source}', line {start}: there are over {MAX_COLUMNS:,} columns.")
    names = [folded(cell) or cell for cell in header]
    if repeated := [name for name in names if name and names.count(name) > 1]:
        raise InputError(f"'{source}', line {start}: the header has '{repeated[0]}' twice.")
    records = _without_totals(records, source)
    has_index = not names[0] and all(cells[0].isdigit() for _, cells in records)  # as pandas and R write one
    named = {position: name for position, name in enumerate(names) if name}
    columns: dict[str, list[Any]] = {name: [] for name in named.values()}
    for line, cells in records:
        if cells == header:
            raise InputError(f"'{source}', line {line}: the header is repeated.")
        stray = [cell for i, cell in enumerate(cells) if cell and i not in named and not (i == 0 and has_index)]
        if stray:
            hint = f" A value that holds {delimiter!r} must be in quotation marks." if delimiter else ""
            raise InputError(f"'{source}', line {line}: the value {stray[-1]!r:.60} is under no header.{hint}")
        for position, name in named.items():
            columns[name].append((cells[position] or None) if position < len(cells) else None)
    return Table(source, columns, [line for line, _ in records], delimiter)


def no_header_error(source: str, cells: list[str], header_names: Collection[str]) -> InputError:
    hint = next((hint for cell in cells if (hint := suggest(cell, header_names)).startswith("Did")), "")
    return InputError(
        f"'{source}' has no header with a column such as 'question' or 'prompt'. It has {', '.join(cells)!r:.200}. "
        f"{hint} Add a header, or map your own names, as in columns={{'question': 'Frage'}}.".replace("  ", " ")
    )


def _without_totals(records: list[Record], source: str) -> list[Record]:
    """Up to three last rows that sum up the rest. Each has a short label and otherwise numbers."""
    for count in (3, 2, 1):
        body, tail = [cells for _, cells in records[:-count]], [cells for _, cells in records[-count:]]
        if body and all(map(_is_labelled_numbers, tail)) and _sum_up(tail, body):
            for line, cells in records[-count:]:
                logger.warning("'%s', line %d looks like a total row, and is not read: %.80s", source, line, cells)
            return records[:-count]
    return records


def _is_labelled_numbers(cells: list[str]) -> bool:
    labels = [cell for cell in cells if cell and not _NUMBER.fullmatch(cell)]
    return len(labels) == 1 and _LABEL.fullmatch(labels[0]) is not None


def _sum_up(tail: list[list[str]], body: list[list[str]]) -> bool:
    """Whether the rows are mostly empty, or one holds a column's sum and any other its mean or its count."""
    filled = [position for position, column in enumerate(zip(*body, strict=False)) if all(column)]
    if filled and all(2 * sum(not "".join(row[i : i + 1]) for i in filled) > len(filled) for row in tail):
        return True
    fewest = 3 if any(map(_is_labelled_numbers, body)) else 2  # "one,1", "two,2" and "three,3" add up by chance
    for position, mark in product(range(min(map(len, tail))), ".,"):
        numbers = [_number(row[position], mark) for row in body if position < len(row)]
        numbers = [number for number in numbers if not math.isnan(number)]
        total, found = sum(numbers), [_number(row[position], mark) for row in tail]
        if sum(map(bool, numbers)) >= fewest and sum(math.isclose(value, total) for value in found) == 1:
            known = (total, total / len(numbers), len(numbers))
            if all(any(math.isclose(value, other, rel_tol=1e-2) for other in known) for value in found):
                return True
    return False


def _number(cell: str, decimal_mark: str) -> float:
    with suppress(ValueError):
        return float(re.sub(rf"[^-\d{decimal_mark}]", "", cell * bool(_NUMBER.fullmatch(cell))).replace(",", "."))
    return math.nan
