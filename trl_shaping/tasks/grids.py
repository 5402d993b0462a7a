"""From the cells of a spreadsheet or a delimited file to a table."""

import logging
import math
import re
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from statistics import fmean
from typing import Any, TypeVar

from .._utils.errors import InputError, suggest
from .table import MAX_COLUMNS, Table, folded, squashed

logger = logging.getLogger(__name__)

# A record is the line that a row starts on, and the row's cells.
Record = tuple[int, list[str]]

Place = TypeVar("Place")
# The header must be within this many lines of the top.
LINES_TO_SEARCH = 50
# What spreadsheets and people call a row of totals. A question can have the same number as a total by chance.
_TOTAL_LABEL = re.compile(
    r"(?:(?:grand|sub|overall)[ -]?)?(?:totals?|sum|average|avg|mean|count|overall"
    r"|summe|gesamt(?:summe|ergebnis)?|insgesamt|ergebnis|mittelwert|durchschnitt|anzahl|somme|total général|moyenne"
    r"|suma|total general|promedio|media|soma|total geral|média|totale|somma|totaal|gemiddelde|razem|średnia|summa"
    r"|totalt|yhteensä|celkem|összesen|toplam|итого?|всего|сумма|среднее|合计|总计|合計|總計|総計|平均|합계|총계|평균)"
    r"(?: \(.*\))? ?[:：]?",
    re.IGNORECASE,
)
_NUMBER = re.compile(r"[-+$€£]?[\d.,\s]+[%€]?")


def find_header(rows: Mapping[Place, list[str]], header_names: Collection[str]) -> Place | None:
    """The key of the first row with the most `header_names`. None if no row has any."""
    wanted = set(map(squashed, header_names))
    known = {place: len(wanted.intersection(map(squashed, cells))) for place, cells in rows.items()}
    return max(known, key=known.__getitem__) if any(known.values()) else None


def table_of(rows: list[Record], origin: str, delimiter: str = "") -> Table:
    """The table of the rows that are not empty, starting with the header. A workbook has no delimiter."""
    (start, header), *records = rows
    if len(header) > MAX_COLUMNS:
        raise InputError(f"'{origin}', line {start}: there are over {MAX_COLUMNS:,} columns.")
    names = [folded(cell) or cell for cell in header]
    repeated = [name for name in names if name and names.count(name) > 1]
    if repeated:
        raise InputError(f"'{origin}', line {start}: the header has '{repeated[0]}' twice.")
    records = _without_totals(records, origin)
    # pandas and R write an index as a first column with no name.
    has_index = not names[0] and all(cells[0].isdigit() for _, cells in records)
    named = {position: name for position, name in enumerate(names) if name}
    columns: dict[str, list[Any]] = {name: [] for name in named.values()}
    for line, cells in records:
        if cells == header:
            raise InputError(f"'{origin}', line {line}: the header is repeated.")
        stray = [cell for i, cell in enumerate(cells) if cell and i not in named and not (i == 0 and has_index)]
        if stray:
            hint = f" A value that holds {delimiter!r} must be in quotation marks." if delimiter else ""
            raise InputError(f"'{origin}', line {line}: the value {stray[-1]!r:.60} is under no header.{hint}")
        for position, name in named.items():
            cell = cells[position] if position < len(cells) else ""
            columns[name].append(cell or None)
    return Table(origin, columns, [line for line, _ in records], delimiter)


def no_header_error(origin: str, rows: Iterable[list[str]], header_names: Collection[str]) -> InputError:
    """The error for a file with no header. It shows the first of the widest rows, which is likely the header."""
    cells = max(rows, key=len, default=[])
    if not any(cells):
        return InputError(f"'{origin}' has no rows.")
    hints = (suggest(cell, header_names) for cell in cells)
    hint = next((hint for hint in hints if hint.startswith("Did")), "")
    return InputError(
        f"'{origin}' has no header with a column such as 'question' or 'prompt'. It has {', '.join(cells)!r:.200}. "
        f"{hint} Add a header, or map your own names, as in columns={{'question': 'Frage'}}.".replace("  ", " ")
    )


def _without_totals(records: list[Record], origin: str) -> list[Record]:
    """Leaves out last rows that are labelled as totals, if all their numbers agree with the rows above them."""
    end = len(records)
    while end > 1 and _is_labelled_total(records[end - 1][1]):
        end -= 1
    body = [cells for _, cells in records[:end]]
    if not all(_agrees(cells, body) for _, cells in records[end:]):
        return records
    for line, cells in records[end:]:
        logger.warning("'%s', line %d is a total row, and is not read: %.80s", origin, line, cells)
    return records[:end]


def _is_labelled_total(cells: list[str]) -> bool:
    filled = [cell for cell in cells if cell]
    labels = [cell for cell in filled if not _NUMBER.fullmatch(cell)]
    return len(labels) == 1 < len(filled) and _TOTAL_LABEL.fullmatch(labels[0]) is not None


def _agrees(cells: list[str], body: list[list[str]]) -> bool:
    """Whether each number is its column's sum, mean or count, with either decimal mark."""

    def is_statistic(position: int, decimal_mark: str) -> bool:
        column = [_number(row[position], decimal_mark) for row in body if position < len(row)]
        numbers = [number for number in column if not math.isnan(number)]
        value = _number(cells[position], decimal_mark)
        if value == len(body) or (numbers and math.isclose(value, sum(numbers))):
            return True
        # A spreadsheet shows a mean rounded.
        return bool(numbers) and math.isclose(value, fmean(numbers), rel_tol=1e-2)

    positions = [position for position, cell in enumerate(cells) if _NUMBER.fullmatch(cell)]
    return all(is_statistic(position, ".") or is_statistic(position, ",") for position in positions)


def _number(cell: str, decimal_mark: str) -> float:
    if _NUMBER.fullmatch(cell):
        with suppress(ValueError):
            return float(re.sub(rf"[^-\d{decimal_mark}]", "", cell).replace(",", "."))
    return math.nan
