"""The prompts and the rows that every task shares."""

import string
from collections.abc import Iterable, Sequence
from itertools import compress
from typing import NamedTuple

from .._names import InputError, suggest
from ..answers.transcript import Text, message_text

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
    answer = ", ".join(compress(string.ascii_uppercase, correct))
    return Item(choice_prompt(question, options), answer, reasoning)


def choice_prompt(question: str, options: Sequence[str]) -> str:
    lines = [f"{string.ascii_uppercase[i]}. {option}" for i, option in enumerate(options)]
    return "\n".join([question, *lines, "", CHOICE_INSTRUCTION])


def question_of(prompt: Text) -> str:
    """The text, or the last user message, without our instruction. Saved reward models depend on this."""
    if not isinstance(prompt, str):
        asked = [message for message in prompt if message.get("role") == "user"] or prompt
        prompt = message_text(asked[-1])
    text = prompt.strip().removesuffix("<think>").rstrip()
    return text.removesuffix(CHOICE_INSTRUCTION).removesuffix(MATH_INSTRUCTION).rstrip()


def math_item(problem: str, answer: str, reasoning: str | None = None) -> Item:
    return Item(f"{problem.strip()}\n\n{MATH_INSTRUCTION}", answer, reasoning)
