"""Traces that already exist, matched to the questions by their text."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..._names import InputError, require_column
from ...answers.transcript import rebuild_completion
from ...tasks.layouts import with_prompts
from ...tasks.rows import question_of
from ...tasks.sources import existing, read_file
from .replies import Reply

_TRACE_COLUMNS = ("reasoning", "trace", "completion", "response", "text")


@dataclass(kw_only=True)
class TraceFile:
    """`column` holds a text, a list of texts or chat messages. It may be left out if one has a usual name."""

    file: str
    column: str | None = None

    @property
    def default_name(self) -> str:
        return Path(self.file).stem

    def replies(self, questions: Sequence[str]) -> list[list[Reply]]:
        """For each question, all that the file has."""
        rows = with_prompts(read_file(existing(self.file)), self.file)
        column = self._trace_column(rows.column_names)
        found: dict[str, list[Reply]] = defaultdict(list)
        for number, row in enumerate(rows, start=1):
            ending = row.get("finish_reason")
            found[_matchable(question_of(row["prompt"]))] += [
                Reply(text, finish_reason=ending if isinstance(ending, str) else None)
                for text in self._texts(row[column], number)
            ]
        matched = [found.get(_matchable(question), []) for question in questions]
        if not any(matched):
            raise InputError(
                f"No question in '{self.file}' is among the data set's. The file's first is "
                f"{next(iter(found))!r:.200}, and the data set's is {_matchable(questions[0])!r:.200}."
            )
        return matched

    def _trace_column(self, columns: list[str]) -> str:
        names = [self.column] if self.column else [name for name in _TRACE_COLUMNS if name in columns]
        if len(names) != 1:
            raise InputError(f"Set 'column' to the one that holds the traces in '{self.file}': {', '.join(columns)}.")
        require_column(names, columns, f"'{self.file}'")
        return names[0]

    def _texts(self, cell: Any, number: int) -> list[str]:
        parts = cell if isinstance(cell, list) else [cell]
        if all(isinstance(part, str | None) for part in parts):
            return [part or "" for part in parts]
        if all(isinstance(part, dict) and "content" in part for part in parts):
            return [rebuild_completion(None, parts)]
        raise InputError(f"'{self.file}', row {number}: a trace must be text or chat messages, but is {cell!r:.100}.")


def _matchable(question: str) -> str:
    return " ".join(question.split())
