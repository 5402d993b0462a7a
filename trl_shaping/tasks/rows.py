"""A task's rows before they have prompts."""

import string
from collections.abc import Iterable, Sequence
from itertools import compress
from typing import NamedTuple

from .._utils.errors import InputError, suggest


class Item(NamedTuple):
    question: str
    answer: str
    reasoning: str | None = None
    options: Sequence[str] = ()


class MissingSplitError(InputError):
    pass


def require_split(origin: str, split: str, splits: Iterable[str]) -> None:
    if split not in splits:
        raise MissingSplitError(f"{origin} has no split '{split}'. {suggest(split, splits)}".strip())


def choice_item(question: str, options: Sequence[str], correct: Sequence[bool], reasoning: str | None = None) -> Item:
    return Item(question, ", ".join(compress(string.ascii_uppercase, correct)), reasoning, options)
