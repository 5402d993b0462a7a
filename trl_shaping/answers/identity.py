"""Which rollouts of a group gave the same answer."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

from .._names import InputError, resolve
from .choices import TEN_OPTIONS, extract_choices, gold_choices, option_letters, read_bare_list, read_choices
from .math_extraction import extract_math_answer
from .math_grader import shared_grader
from .tags import answer_block

AnswerExtractor = Callable[[str], Hashable]
"""A completion's text to its answer, or to None if it has none. Equal values are the same answer."""

AnswerReader = Callable[[str, frozenset[str] | None], Hashable]  # the same, told the gold options if there are any


@dataclass(frozen=True)
class MathAnswer:
    """An answer that is compared by value and not by spelling."""

    text: str


def answer_reader(extractor: str | AnswerExtractor) -> AnswerReader:
    """The reader for "auto", "choices", "math", an extractor, or the dotted path of one."""
    built_in: dict[str, AnswerReader] = {"auto": _read_either, "choices": _read_choices, "math": _read_math}
    if isinstance(extractor, str) and extractor in built_in:
        return built_in[extractor]
    extract = extractor if callable(extractor) else resolve("answer_extractor", extractor, built_in)

    def read(text: str, gold_options: frozenset[str] | None) -> Hashable:
        answer = extract(text)
        if isinstance(answer, set):
            return frozenset(answer)
        return tuple(answer) if isinstance(answer, list) else answer

    return read


def gold_options(gold: object) -> frozenset[str] | None:
    """The gold as an option set, or None if it is something else."""
    try:
        return gold_choices(gold)
    except InputError:
        return None


def answer_ids(answers: Sequence[Hashable]) -> list[int]:
    """One integer per answer of a group, equal for equivalent answers. Unreadable ones share an id."""
    leader_of = shared_grader.classes(answer.text for answer in answers if isinstance(answer, MathAnswer))
    keys = [MathAnswer(leader_of[answer.text]) if isinstance(answer, MathAnswer) else answer for answer in answers]
    ids: dict[Hashable, int] = {}
    return [ids.setdefault(key, len(ids)) for key in keys]


def _read_choices(text: str, gold: frozenset[str] | None) -> Hashable:
    return extract_choices(text, option_letters(gold) if gold else TEN_OPTIONS) or None


def _read_math(text: str, gold: frozenset[str] | None) -> Hashable:
    answer = extract_math_answer(text)
    return None if answer is None else MathAnswer(answer)


def _read_either(text: str, gold: frozenset[str] | None) -> Hashable:
    answer = extract_math_answer(text)
    if gold:
        return read_choices(answer_block(text) or answer or "", option_letters(gold)) or None
    if answer is None:
        return None
    return read_bare_list(answer, TEN_OPTIONS) or MathAnswer(answer)
