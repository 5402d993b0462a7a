"""Reading JSON and JSON Lines. The reader of `datasets` would turn a gold such as "2020-01-01" into a timestamp."""

import json
import re
from collections.abc import Collection, Iterator
from typing import Any

from .._utils.errors import InputError
from .table import MAX_COLUMNS, MAX_NESTING, Table, check_limits, squashed

# A comma is left at the end of each line when an array loses its brackets.
_SPACE = re.compile(r"[\s,]*")


def read_json(text: str, origin: str, header_names: Collection[str]) -> Table:
    """One object after another, an array of them, or one object that wraps such an array."""
    lines = []
    records = []
    for number, record in _values(text, origin):
        lines.append(number)
        records.append(record)
    if len(records) == 1 and (inner := _array_in(records[0], header_names)) is not None:
        lines = []
        records = inner

    columns: dict[str, list[Any]] = {}
    first_spelling: dict[str, str] = {}
    column_of: dict[str, str] = {}
    for index, record in enumerate(records):
        try:
            if not isinstance(record, dict):
                raise InputError("it is not a JSON object")
            check_limits(record)
        except InputError as error:
            line = f" (line {lines[index]})" if lines else ""
            raise InputError(f"'{origin}', row {index + 1}{line}: {error}.") from None
        for key, value in record.items():
            # `Answer` in one row is the `answer` of another, unless a row has both.
            if key not in column_of:
                twin = first_spelling.setdefault(squashed(key) or key, key)
                column_of[key] = key if twin in record else twin
            if column_of[key] not in columns:
                if len(columns) == MAX_COLUMNS:
                    raise InputError(f"'{origin}', row {index + 1}: there are over {MAX_COLUMNS:,} different keys.")
                columns[column_of[key]] = [None] * len(records)
            columns[column_of[key]][index] = value
    return Table(origin, columns, lines or None)


def _values(text: str, origin: str) -> Iterator[tuple[int, Any]]:
    """Each top-level value, with the line that it starts on."""
    decoder = json.JSONDecoder(object_pairs_hook=_object)
    line = 1
    counted = 0
    end = 0
    while (start := _SPACE.match(text, end).end()) < len(text):  # type: ignore[union-attr]
        line = line + text.count("\n", counted, start)
        counted = start
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            found = "" if error.lineno == line else f", line {error.lineno}"
            raise InputError(f"'{origin}', line {line} is not JSON ({error.msg}{found}).") from error
        except RecursionError as error:
            raise InputError(f"'{origin}', line {line}: values are nested over {MAX_NESTING} deep.") from error
        except ValueError as error:
            raise InputError(f"'{origin}', line {line}: {error}") from error
        yield line, value


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record = dict(pairs)
    if len(record) < len(pairs):
        seen: set[str] = set()
        for key, _ in pairs:
            if key in seen:
                raise ValueError(f"an object has the key '{key}' twice.")
            seen.add(key)
    return record


def _array_in(value: object, header_names: Collection[str]) -> list[Any] | None:
    """The array of rows that the value is or wraps, or None if the value is itself a row."""
    if not isinstance(value, dict):
        return value if isinstance(value, list) else None
    if set(map(squashed, value)) & set(map(squashed, header_names)):
        return None
    arrays = [part for part in value.values() if isinstance(part, list) and part and isinstance(part[0], dict)]
    return arrays[0] if len(arrays) == 1 else None
