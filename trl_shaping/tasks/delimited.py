"""CSV and TSV. Every value stays text, so `None`, `NA` and `025` are what they say."""

import csv
import io
import logging
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

from .._utils.errors import InputError
from .grids import LINES_TO_SEARCH, Record, find_header, no_header_error, table_of
from .table import MAX_FIELD_CHARACTERS, Table

logger = logging.getLogger(__name__)

_DELIMITERS = ",;\t|"
# Exports write ="025" to stop a spreadsheet from dropping the leading zero.
_KEPT_AS_TEXT = re.compile(r'="([^"]*)"')


def read_delimited(text: str, origin: str, header_names: Collection[str], preferred: str) -> Table:
    """The header is the first line with the most `header_names`. `preferred` is the delimiter that breaks a tie."""
    lines = text.split("\n")
    with _field_limit():
        start, delimiter = _header_place(lines[:LINES_TO_SEARCH], origin, header_names, preferred)
        title = [line for line in lines[:start] if line.strip(f'{_DELIMITERS}" ') and not line.startswith("sep=")]
        if title:
            logger.warning("'%s': the header is on line %d. Above it, not read: %.80r", origin, start + 1, title[0])
        records = _records(lines, start, delimiter, origin)
    return table_of(records, origin, delimiter)


def _header_place(lines: list[str], origin: str, header_names: Collection[str], preferred: str) -> tuple[int, str]:
    """The header's line and its delimiter."""
    rows = {}
    for number, line in enumerate(lines):
        for delimiter in preferred + _DELIMITERS:
            rows[number, delimiter] = [cell.strip(' "') for cell in line[:10_000].split(delimiter)]
    header = find_header(rows, header_names)
    if header is None:
        raise no_header_error(origin, filter(any, rows.values()), header_names)
    return header


def _records(lines: list[str], start: int, delimiter: str, origin: str) -> list[Record]:
    """The rows that are not empty, from the header on, each with the line that it starts on."""
    body = lines[start:]
    filled = sum(bool(line.strip("\t ")) for line in body)
    # Many TSV writers use no quoting. Equal tab counts show it, if quoting would fail or would join lines.
    is_even = delimiter == "\t" and len({line.count("\t") for line in body if line.strip("\t ")}) == 1
    try:
        records = _parse(body, start, origin, delimiter=delimiter)
        if not is_even or len(records) == filled:
            return records
    except InputError:
        if not is_even:
            raise
    return _parse(body, start, origin, delimiter=delimiter, quoting=csv.QUOTE_NONE)


def _parse(body: list[str], start: int, origin: str, **dialect: Any) -> list[Record]:
    reader = csv.reader(io.StringIO("\n".join(body)), strict=True, skipinitialspace=True, **dialect)
    records = []
    line = start + 1
    try:
        for cells in reader:
            cells = list(map(_cleaned, cells))
            if any(cells):
                records.append((line, cells))
            line = start + reader.line_num + 1
    except csv.Error as error:
        cause = f"a field has over {MAX_FIELD_CHARACTERS:,} characters, or " if "limit" in str(error) else ""
        raise InputError(
            f"'{origin}', line {line}: {cause}a quotation mark is not closed where its value ends. "
            'Inside a quoted value, write one as "".'
        ) from error
    return records


def _cleaned(cell: str) -> str:
    cell = cell.strip().strip("\u200b\ufeff").strip()
    guarded = _KEPT_AS_TEXT.fullmatch(cell) if cell.startswith("=") else None
    return guarded[1] if guarded else cell


@contextmanager
def _field_limit() -> Iterator[None]:
    # The csv module's limit is global, so it must be put back.
    before = csv.field_size_limit(MAX_FIELD_CHARACTERS)
    try:
        yield
    finally:
        csv.field_size_limit(before)
