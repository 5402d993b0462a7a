"""The `<answer>` block, and the reasoning before it."""

import re

from .parts import REASONING, REPLY, parts_of, texts_of, without_reasoning_marks

_ANSWER_TAG = re.compile(r"</?answer>")
ANSWER_BLOCK = re.compile(r"<answer>((?:(?!</?answer>).)*+)</answer>", re.DOTALL)


def is_think_answer_format(completion: str) -> bool:
    """Whether the text is one block of reasoning, then one answer block, with only white space around them.

    The reasoning may be in `<think>` tags, or in the marks of another model family.

    Args:
        completion: The model's text.
    """
    parts = parts_of(completion)
    if [part.kind for part in parts] != [REASONING, REPLY] or not parts[0].is_whole:
        return False
    is_plain = without_reasoning_marks(parts[0].text) == parts[0].text and not _ANSWER_TAG.search(parts[0].text)
    return is_plain and ANSWER_BLOCK.fullmatch(parts[1].text.strip()) is not None


def think_answer(reasoning: str, answer: str) -> str:
    return f"<think>{reasoning}</think>\n<answer>{answer}</answer>"


def answer_block(completion: str) -> str | None:
    """The inside of the last complete answer block that is outside the reasoning and the tools' texts."""
    blocks = [block for text in texts_of(completion, REPLY) for block in ANSWER_BLOCK.findall(text)]
    return blocks[-1] if blocks else None


def reasoning_of(completion: str) -> str:
    """The reasoning, or if that is blank the reply. Never an answer block, and never a tag."""
    # An answer block that was cut off runs to the end of the text.
    replies = [ANSWER_BLOCK.sub("", text).partition("<answer>")[0] for text in texts_of(completion, REPLY)]
    return think_blocks(completion) or _without_answers(replies)


def think_blocks(completion: str) -> str:
    return _without_answers(list(map(without_reasoning_marks, texts_of(completion, REASONING))))


def _without_answers(texts: list[str]) -> str:
    return "\n".join(_ANSWER_TAG.sub("", ANSWER_BLOCK.sub("", text)).strip() for text in texts).strip()
