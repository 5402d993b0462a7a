"""Completions or traces that a file already holds."""

from collections.abc import Sequence
from typing import Any

from .._utils.errors import InputError
from ..answers.transcript import rebuild_completion
from .responses_api import response_as_chat
from .table import Table

COMPLETION_COLUMNS = ("completion", "completions", "response", "responses", "generated_text", "model_outputs")

# Each of a row's texts comes with its finish_reason, if the file has one.
Texts = list[tuple[str, str | None]]


def text_column(table: Table, column: str | None, usual_names: Sequence[str], setting: str = "'column'") -> str:
    """The column of texts. `column` may be None if one has a usual name. `setting` is how the user names it."""
    names = [table.require(column)] if column else table.find(*usual_names)
    if len(names) != 1:
        raise InputError(
            f"Set {setting} to the one that holds the texts in '{table.origin}': {', '.join(table.names)}."
        )
    return names[0]


def texts_in(table: Table, column: str | None, usual_names: Sequence[str]) -> list[Texts]:
    """A cell holds a text, chat messages, or a list of either."""
    column = text_column(table, column, usual_names)
    if all(cell is None for cell in table.column(column)):
        raise InputError(f"In '{table.origin}', no row has a text in '{column}'.")
    return list(table.read(_texts, column, *table.find("finish_reason")[:1]))


def is_chat(cell: object) -> bool:
    if not (isinstance(cell, list) and cell):
        return False
    return all(isinstance(message, dict) and ("content" in message or "role" in message) for message in cell)


def _texts(cell: object, ending: object = None) -> Texts:
    parts = _flattened(response_as_chat(cell))
    endings = ending if isinstance(ending, list) and len(ending) == len(parts) else [ending] * len(parts)
    return [(part, end if isinstance(end, str) else None) for part, end in zip(parts, endings, strict=True)]


def _flattened(cell: Any) -> list[str]:
    if is_chat(cell):
        return [rebuild_completion(None, cell)]
    if isinstance(cell, list):
        return [text for part in cell for text in _flattened(part)]
    if not isinstance(cell, str | None):
        raise InputError(f"expected a text, a list of texts or chat messages, but got {cell!r:.100}")
    return [cell or ""]
