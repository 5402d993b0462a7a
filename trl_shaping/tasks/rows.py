"""The prompts and the rows that every task shares."""

import string
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from .._names import InputError, suggest

CHOICE_INSTRUCTION = (
    "Select every correct option. Reason inside <think> </think>, then give the letters inside <answer> </answer>."
)
MATH_INSTRUCTION = "Reason step by step inside <think> </think>, then give the final answer inside <answer> </answer>."


class Item(NamedTuple):
    prompt: str
    answer: str
    reasoning: str | None = None


class MissingSplitError(InputError):
    pass


def require_split(source: str, split: str, splits: Iterable[str]) -> None:
    if split not in splits:
        raise MissingSplitError(f"{source} has no split '{split}'. {suggest(split, splits)}".strip())


def choice_item(question: str, options: Sequence[str], correct: Sequence[bool], reasoning: str | None = None) -> Item:
    letters = string.ascii_uppercase[: len(options)]
    lines = [f"{letter}. {option}" for letter, option in zip(letters, options, strict=True)]
    answer = ", ".join(letter for letter, is_correct in zip(letters, correct, strict=True) if is_correct)
    return Item("\n".join([question, *lines, "", CHOICE_INSTRUCTION]), answer, reasoning)


def math_item(problem: str, answer: str, reasoning: str | None = None) -> Item:
    return Item(f"{problem.strip()}\n\n{MATH_INSTRUCTION}", answer, reasoning)
