"""A task's completions: sampled and saved as they come, or read from a file."""

import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path
from typing import Any

from datasets import Dataset
from tqdm.auto import tqdm

from .._utils.errors import InputError
from ..answers.transcript import Text, rebuild_completion
from ..runs.journal import Journal
from ..sampling import LocalModel, Request
from ..tasks.files import existing, read_file
from ..tasks.layouts import Layout, matchable, questions_in, user_rows
from ..tasks.prompts import PromptStyle, question_of
from ..tasks.roles import has_questions, mapped_names
from ..tasks.table import Table
from ..tasks.texts import COMPLETION_COLUMNS, Texts, text_column, texts_in

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Question:
    prompt: Text
    # The gold is text, unless a reward function does the grading.
    gold: Any
    # These are the options' letters, if the data names them.
    letters: str | None = None
    # A reward function is given the data's row. There is one row, or one for each sample.
    rows: list[Mapping[str, Any]] = field(default_factory=list)


@dataclass(frozen=True)
class Episodes:
    """An agent's samples. Each field has a list for each question, with a value for each of its episodes."""

    texts: list[Texts]
    rewards: list[list[float | None]]
    # The turns and the failed calls are counted for each sample of each question.
    counts: dict[str, list[list[int]]]


def questions_of(rows: Dataset, keeps_rows: bool) -> list[Question]:
    blank = [None] * len(rows)
    golds = rows["answer"] if "answer" in rows.column_names else blank
    letters = rows["letters"] if "letters" in rows.column_names else blank
    kept = [[row] for row in rows] if keeps_rows else [[] for _ in blank]
    return list(map(Question, rows["prompt"], golds, letters, kept))


def sampling_settings(model: LocalModel) -> dict[str, Any]:
    return model.settings | {"max_new_tokens": model.max_new_tokens}


def token_limits(model: LocalModel, questions: Sequence[Question]) -> dict[str, Any]:
    return model.token_limits([Request("", question.prompt) for question in questions])


def sample(model: LocalModel, questions: Sequence[Question], count: int, file: Path) -> list[Texts]:
    """`count` completions for each question. Those that `file` already holds are not made again."""
    journal = Journal(file, sampling_settings(model), ("completion", "finish_reason"))
    requests = []
    for question in questions:
        text = question_of(question.prompt)
        requests.append([Request(text, question.prompt, draw) for draw in range(count)])
    distinct = {request.key: request for request in chain(*requests)}
    pending = [request for key, request in distinct.items() if journal.get(key) is None]
    with tqdm(desc=file.stem, total=len(distinct), initial=len(distinct) - len(pending), unit="sample") as progress:
        for batch in model.sample(pending):
            records = []
            for request, (text, ending) in batch:
                records.append(
                    {"key": request.key, "prompt": request.prompt, "completion": text, "finish_reason": ending}
                )
            journal.save(*records)
            progress.update(len(batch))
    samples = []
    for row in requests:
        saved = [journal.get(request.key) or {} for request in row]
        samples.append([(record["completion"], record["finish_reason"]) for record in saved])
    return samples


def read_user_task(file: str, column: str | None, layout: Layout) -> tuple[Dataset, list[Texts]]:
    """The rows and the completions of a file that is its own task."""
    table = _read(file, layout)
    column = text_column(table, column, COMPLETION_COLUMNS)
    if not has_questions(table, layout.columns):
        logger.warning("'%s' has no column of questions, so each row counts as a question of its own.", file)
        table = table.with_column("prompt", [f"Row {number}" for number in range(1, len(table) + 1)])
    texts = texts_in(table, column, COMPLETION_COLUMNS)
    if not all(texts):
        raise table.error(texts.index([]), "there is no completion")
    return user_rows(table, layout, PromptStyle(), used_elsewhere=[column]), texts


def merge_samples(asked: Sequence[Question], texts: Sequence[Texts]) -> tuple[list[Question], list[Texts]]:
    """Rows with the same prompt and gold are samples of one question."""
    questions: dict[tuple[str, str], tuple[Question, Texts]] = {}
    for index, question in enumerate(asked):
        key = (repr(question.prompt), repr(question.gold))
        merged, samples = questions.setdefault(key, (replace(question, rows=[]), []))
        merged.rows.extend(question.rows * len(texts[index]))
        samples += [(rebuild_completion(question.prompt, text), ending) for text, ending in texts[index]]
    return [question for question, _ in questions.values()], [samples for _, samples in questions.values()]


def read_for(questions: Sequence[Question], file: str, column: str | None) -> list[Texts]:
    """A file's completions for a task's questions, all of which must have one."""
    table = _read(file, Layout())
    found: dict[str, Texts] = defaultdict(list)
    for question, texts in zip(questions_in(table), texts_in(table, column, COMPLETION_COLUMNS), strict=True):
        found[question] += texts
    wanted = [matchable(question.prompt) for question in questions]
    missing = [question for question in wanted if not found.get(question)]
    if missing:
        raise InputError(
            f"'{file}' has no completion for {len(missing)} of the task's {len(wanted)} questions, such as "
            f"{missing[0]!r:.200}. To score only what it has, give it golds and name no task."
        )
    return [found[question] for question in wanted]


def _read(file: str, layout: Layout) -> Table:
    return read_file(existing(file), encoding=layout.encoding, header_names=mapped_names(layout.columns))
