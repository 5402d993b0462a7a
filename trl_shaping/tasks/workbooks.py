"""Excel workbooks. Every value becomes text, as in a CSV file."""

import datetime
import logging
import warnings
from collections.abc import Collection
from contextlib import closing
from itertools import chain
from pathlib import Path
from typing import Any

import openpyxl

from .._utils.errors import InputError
from .grids import LINES_TO_SEARCH, Record, find_header, no_header_error, table_of
from .table import NumberCell, Table

logger = logging.getLogger(__name__)


def read_workbook(path: Path, source: str, header_names: Collection[str]) -> Table:
    """The one visible sheet that has a header with any of `header_names`. A formula gives its saved result."""
    # openpyxl warns about styles, which we do not read.
    with path.open("rb") as file, warnings.catch_warnings(action="ignore", category=UserWarning):
        try:
            with closing(openpyxl.load_workbook(file, read_only=True, data_only=True)) as book:
                visible = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
                sheets = {sheet.title: _records(sheet, source) for sheet in visible}
        except Exception as error:  # openpyxl has no common class of error
            raise InputError(f"Cannot read '{source}' as an Excel workbook: {error}") from error
    tops = {title: [cells for _, cells in records[:LINES_TO_SEARCH]] for title, records in sheets.items()}
    headers = {title: find_header(dict(enumerate(rows)), header_names) for title, rows in tops.items()}
    found = {title: start for title, start in headers.items() if start is not None}
    if not found:
        raise no_header_error(source, chain(*tops.values()), header_names)
    if len(found) > 1:
        raise InputError(f"'{source}' has data in several sheets: {', '.join(found)}. Hide all but one, or save each.")
    ((title, start),) = found.items()
    if start:
        logger.warning("'%s': above the header, not read: %.80r", source, " ".join(sheets[title][0][1]))
    return table_of(sheets[title][start:], source)


def _records(sheet: Any, source: str) -> list[Record]:
    sheet.reset_dimensions()  # some writers state a wrong size, and the rows past it would be lost
    rows = list(enumerate(sheet.iter_rows(values_only=True), start=1))
    if dated := [line for line, row in rows if any(isinstance(value, datetime.date | datetime.time) for value in row)]:
        logger.warning(
            "'%s', line %d holds a date or a time. Check that Excel did not make it of 1/2 or 1:2.", source, dated[0]
        )
    return [(line, cells) for line, row in rows if any(cells := [_text(value) for value in row])]


def _text(value: Any) -> str:
    if isinstance(value, float):
        return NumberCell(f"{value:.15g}")  # as Excel shows it, so that 0.30000000000000004 is 0.3
    if isinstance(value, datetime.datetime):
        return str(value).removesuffix(" 00:00:00")
    return "" if value is None else str(value).strip()
