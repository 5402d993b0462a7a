"""Traces that already exist, matched to the questions by their text."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ..._utils.errors import InputError
from ...sampling.replies import Reply
from ...tasks.files import existing, read_file
from ...tasks.layouts import matchable, questions_in
from ...tasks.roles import ColumnMapping, mapped_names
from ...tasks.texts import texts_in

_TRACE_COLUMNS = ("reasoning", "trace", "completion", "response", "text")


@dataclass(kw_only=True)
class TraceFile:
    file: str
    column: str | None = None
    columns: ColumnMapping | None = None
    encoding: str | None = None

    @property
    def default_name(self) -> str:
        return Path(self.file).stem

    def replies(self, questions: Sequence[str]) -> list[list[Reply]]:
        """For each question, all that the file has."""
        table = read_file(existing(self.file), encoding=self.encoding, header_names=mapped_names(self.columns))
        found: dict[str, list[Reply]] = defaultdict(list)
        rows = zip(questions_in(table, self.columns), texts_in(table, self.column, _TRACE_COLUMNS), strict=True)
        for question, texts in rows:
            found[question] += [Reply(text, finish_reason=ending) for text, ending in texts]
        matched = [found.get(matchable(question), []) for question in questions]
        if not any(matched):
            raise InputError(
                f"No question in '{self.file}' is among the data set's. The file's first is "
                f"{next(iter(found))!r:.200}, and the data set's is {matchable(questions[0])!r:.200}."
            )
        return matched
