"""Each completion's answer and verdict, read as the training rewards read them."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from tqdm.auto import tqdm

from .._utils.errors import InputError
from ..answers.choices import extract_choices, gold_choices, option_letters
from ..answers.free_choices import extract_free_choices
from ..answers.math.extraction import gold_math_answer
from ..answers.math.verdicts import grade_maths
from ..tasks.prompts import question_of
from .samples import Question

GRADERS = ("set", "choice", "math")

_OPTION_SET = re.compile(r"[A-Z](?:, [A-Z])*")


class Graded(NamedTuple):
    # The answer is None if it cannot be read. Options are joined by ", ".
    answer: str | None
    # This is None if the maths grader hit a limit, or if a reward function gave None.
    is_correct: bool | None
    # There is a reward only if a reward function did the grading.
    reward: float | None = None


def grader_for(golds: Sequence[str]) -> str:
    if not all(_OPTION_SET.fullmatch(gold) for gold in golds):
        return "math"
    return "choice" if all(len(gold) == 1 for gold in golds) else "set"


def check_golds(grader: str, golds: Sequence[str], task: str) -> None:
    read = gold_math_answer if grader == "math" else gold_choices
    for number, gold in enumerate(golds, start=1):
        try:
            read(gold)
        except InputError as error:
            raise InputError(f"{task}, question {number}: {error}") from error


def grade(
    grader: str, questions: Sequence[Question], texts: Sequence[Sequence[str]], task: str, strict: bool = False
) -> list[list[Graded]]:
    rows = tqdm(zip(questions, texts, strict=True), f"Grading {task}", len(questions), delay=2)
    if grader == "math":
        return [_grade_maths(question, row, strict) for question, row in rows]
    graded = []
    for question, row in rows:
        graded.append([_grade_options(question, text, is_strict=grader == "set") for text in row])
    return graded


def _grade_maths(question: Question, texts: Sequence[str], strict: bool) -> list[Graded]:
    asked = [question_of(question.prompt)] * len(texts)
    return [Graded(*result) for result in grade_maths(texts, [question.gold] * len(texts), asked, strict)]


def _grade_options(question: Question, text: str, is_strict: bool) -> Graded:
    options = gold_choices(question.gold)
    letters = "".join(question.letters or option_letters(options)).upper()
    extract = extract_choices if is_strict else extract_free_choices
    chosen = extract(text, letters, question.prompt)
    return Graded(", ".join(sorted(chosen)) or None, chosen == options)
