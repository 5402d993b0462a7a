"""Excel workbooks. Every value becomes text, as in a CSV file."""

import datetime
import logging
import warnings
from collections.abc import Collection
from contextlib import closing
from itertools import chain
from pathlib import Path

import openpyxl
from openpyxl.worksheet.worksheet import Worksheet

from .._utils.errors import InputError
from .grids import LINES_TO_SEARCH, Record, find_header, no_header_error, table_of
from .table import NumberCell, Table

logger = logging.getLogger(__name__)


def read_workbook(path: Path, origin: str, header_names: Collection[str]) -> Table:
    """The one visible sheet that has a header with any of `header_names`. A formula gives its saved result."""
    # openpyxl warns about styles, which we do not read.
    with path.open("rb") as file, warnings.catch_warnings(action="ignore", category=UserWarning):
        try:
            with closing(openpyxl.load_workbook(file, read_only=True, data_only=True)) as book:
                visible = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
                sheets = {sheet.title: _records(sheet, origin) for sheet in visible}
        except Exception as error:
            # openpyxl has no common class of error.
            raise InputError(f"Cannot read '{origin}' as an Excel workbook: {error}") from error
    tops = {title: [cells for _, cells in records[:LINES_TO_SEARCH]] for title, records in sheets.items()}
    headers = {title: find_header(dict(enumerate(rows)), header_names) for title, rows in tops.items()}
    found = {title: start for title, start in headers.items() if start is not None}
    if not found:
        raise no_header_error(origin, chain(*tops.values()), header_names)
    if len(found) > 1:
        raise InputError(f"'{origin}' has data in several sheets: {', '.join(found)}. Hide all but one, or save each.")
    ((title, start),) = found.items()
    if start:
        logger.warning("'%s': above the header, not read: %.80r", origin, " ".join(sheets[title][0][1]))
    return table_of(sheets[title][start:], origin)


def _records(sheet: Worksheet, origin: str) -> list[Record]:
    # Some writers state a wrong size, and the rows past it would be lost.
    sheet.reset_dimensions()
    rows = list(enumerate(sheet.iter_rows(values_only=True), start=1))
    dated = [line for line, row in rows if any(isinstance(value, datetime.date | datetime.time) for value in row)]
    if dated:
        logger.warning(
            "'%s', line %d holds a date or a time. Check that Excel did not make it of 1/2 or 1:2.", origin, dated[0]
        )
    records = [(line, list(map(_text, row))) for line, row in rows]
    return [(line, cells) for line, cells in records if any(cells)]


def _text(value: object) -> str:
    if isinstance(value, float):
        # Excel shows 15 digits, so its 0.30000000000000004 is 0.3 to the user.
        return NumberCell(f"{value:.15g}")
    if isinstance(value, datetime.datetime):
        return str(value).removesuffix(" 00:00:00")
    return "" if value is None else str(value).strip()
