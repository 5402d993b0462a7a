"""Columns of values that know where they came from, so that an error can name the file and the row."""

import re
import unicodedata
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from .._utils.errors import InputError, require_column

# `datasets` is slow to import, and a table of lists does not need it.
if TYPE_CHECKING:
    from datasets import Dataset

MAX_FIELD_CHARACTERS = 1_000_000
MAX_NESTING = 32
MAX_COLUMNS = 1000

T = TypeVar("T")


def folded(name: str) -> str:
    """A column's name in lower case, with underscores for spaces and punctuation."""
    return re.sub(r"[\W_]+", "_", unicodedata.normalize("NFKC", name).lower()).strip("_")


def squashed(name: str) -> str:
    """Equal for all the ways to write a name: `Answer Key`, `answer_key` and `answerKey`."""
    return folded(name).replace("_", "")


class NumberCell(str):
    """A workbook's number as text. It has a decimal point, whatever mark its user typed."""


class Table:
    """A data set, or lists by column name.

    Attributes:
        lines: The line of the file on which each row starts.
        delimiter: Set for CSV and its kin, and empty for a workbook. The values of both are all text.
    """

    def __init__(
        self,
        origin: str,
        columns: "Mapping[str, list[Any]] | Dataset",
        lines: Sequence[int] | None = None,
        delimiter: str | None = None,
    ) -> None:
        self.origin = origin
        self.delimiter = delimiter
        self._columns = columns
        self._lines = lines
        self.names: list[str] = list(columns) if isinstance(columns, Mapping) else columns.column_names
        self._length = len(next(iter(columns.values()), ()) if isinstance(columns, Mapping) else columns)
        if self._length == 0:
            raise InputError(f"'{origin}' has no rows.")

    def __len__(self) -> int:
        return self._length

    def find(self, *names: str) -> list[str]:
        """The columns that have any of these names, however written."""
        wanted = set(map(squashed, names))
        return [name for name in self.names if squashed(name) in wanted]

    def require(self, name: str) -> str:
        """The column of that name, or a dotted path into one."""
        for head, dot, rest in ((name, "", ""), name.partition(".")):
            found = [head] if head in self.names else self.find(head)
            if not found:
                continue
            path = found[0] + dot + rest
            if rest and all(value is None for value in self.column(path)):
                raise InputError(f"In '{self.origin}', no row's '{found[0]}' has a field '{rest}'.")
            return path
        require_column([name], self.names, f"'{self.origin}'")
        raise AssertionError

    def column(self, name: str) -> Iterator[Any]:
        """A column's values, streamed because they may not fit in memory. A dotted path reaches into mappings."""
        head, *path = [name] if name in self.names else name.split(".")
        if not isinstance(self._columns, Mapping):
            batches = self._columns.select_columns([head]).iter(batch_size=10_000)
            values: Iterator[Any] = (value for batch in batches for value in batch[head])
        else:
            values = iter(self._columns[head])
        for value in values:
            for key in path:
                value = value.get(key) if isinstance(value, Mapping) else None
            yield value

    def read(self, parse: Callable[..., T], *names: str) -> Iterator[T]:
        """Calls `parse` on each row's values in those columns. An `InputError` from it gains the row's place."""
        for index, values in enumerate(zip(*map(self.column, names), strict=True)):
            try:
                for value in values:
                    check_limits(value)
                yield parse(*values)
            except InputError as error:
                raise self.error(index, str(error)) from None

    def with_column(self, name: str, values: list[Any]) -> "Table":
        columns = {name: values} | {other: list(self.column(other)) for other in self.names}
        return Table(self.origin, columns, self._lines, self.delimiter)

    def error(self, index: int, cause: str) -> InputError:
        place = f"row {index + 1}" + ("" if self._lines is None else f" (line {self._lines[index]})")
        return InputError(f"'{self.origin}', {place}: {cause.rstrip('.')}.")

    def dataset(self, replaced: Mapping[str, list[Any]] | None = None, renamed: Sequence[str] = ()) -> "Dataset":
        """All columns, with `replaced` ones first, and the `renamed` ones under their folded names."""
        from datasets import Dataset, concatenate_datasets

        replaced = replaced or {}
        names = {name: folded(name) if name in renamed else name for name in self.names}
        names = {name: new for name, new in names.items() if new not in replaced}
        if len(set(names.values())) < len(names):
            names = {name: name for name in names}
        try:
            if isinstance(self._columns, Mapping):
                kept = {new: _of_one_type(self._columns[name]) for name, new in names.items()}
                return Dataset.from_dict({**replaced, **kept}, on_mixed_types="use_json")
            rows = self._columns.select_columns(list(names)).rename_columns(names) if names else None
            added = Dataset.from_dict(dict(replaced), on_mixed_types="use_json") if replaced else None
            parts = [part for part in (added, rows) if part is not None]
            return concatenate_datasets(parts, axis=1)
        except (ValueError, TypeError, OverflowError) as error:
            raise InputError(f"'{self.origin}' has values that no one column type can hold: {error}") from error


def check_limits(value: object, depth: int = 1) -> None:
    if isinstance(value, str):
        if len(value) > MAX_FIELD_CHARACTERS:
            raise InputError(f"a field has over {MAX_FIELD_CHARACTERS:,} characters")
    elif isinstance(value, list | dict):
        if depth > MAX_NESTING:
            raise InputError(f"values are nested over {MAX_NESTING} deep")
        for part in value.values() if isinstance(value, dict) else value:
            check_limits(part, depth + 1)


def _of_one_type(values: list[Any]) -> list[Any]:
    """The values as texts if Arrow cannot hold them, as with mixed scalars or integers past 64 bits."""
    types = {type(value) for value in values if value is not None}
    is_mixed = len(types) > 1 and types != {int, float}
    is_huge = int in types and any(isinstance(value, int) and abs(value) >= 2**63 for value in values)
    if types & {list, dict} or not (is_mixed or is_huge):
        return values
    return [None if value is None else str(value) for value in values]
