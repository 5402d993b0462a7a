"""The `<think>` and `<answer>` blocks."""

import re

_THINK_TAG = re.compile(r"</?think>")
_ANSWER_TAG = re.compile(r"</?answer>")
_BODY = r"(?:(?!</?(?:think|answer)>).)*+"
_ANSWER_BLOCK = re.compile(rf"<answer>({_BODY})</answer>", re.DOTALL)
_WELL_FORMED = re.compile(rf"\s*<think>{_BODY}</think>\s*<answer>{_BODY}</answer>\s*", re.DOTALL)


def is_think_answer_format(completion: str) -> bool:
    """Whether the text is one think block, then one answer block, with only white space around them.

    Args:
        completion: The model's text.
    """
    return _WELL_FORMED.fullmatch(completion) is not None


def think_answer(reasoning: str, answer: str) -> str:
    return f"<think>{reasoning}</think>\n<answer>{answer}</answer>"


def answer_block(completion: str) -> str | None:
    """The inside of the last complete answer block that is outside the reasoning."""
    blocks = [block for part in _outside_reasoning(completion) for block in _ANSWER_BLOCK.findall(part)]
    return blocks[-1] if blocks else None


def after_reasoning(completion: str) -> str:
    """What follows the last think block. Unfinished reasoning is followed by nothing."""
    rest = completion.rpartition("</think>")[2]
    return "" if "<think>" in rest else rest


def reasoning_of(completion: str) -> str:
    """The think blocks, or if they are blank the rest of the text. Never an answer block, and never a tag."""
    # An answer block that was cut off runs to the end of the text.
    outside = [_ANSWER_BLOCK.sub("", part).partition("<answer>")[0] for part in _outside_reasoning(completion)]
    return think_blocks(completion) or _without_answers(outside)


def think_blocks(completion: str) -> str:
    tags = _THINK_TAG.findall(completion)
    first, *rest = _THINK_TAG.split(completion)
    inside = [part for tag, part in zip(tags, rest, strict=True) if tag == "<think>"]
    is_opened_by_prompt = tags[:1] == ["</think>"]
    return _without_answers([first, *inside] if is_opened_by_prompt else inside)


def _without_answers(parts: list[str]) -> str:
    return "\n".join(_ANSWER_TAG.sub("", _ANSWER_BLOCK.sub("", part)).strip() for part in parts).strip()


def _outside_reasoning(completion: str) -> list[str]:
    tags = _THINK_TAG.findall(completion)
    first, *rest = _THINK_TAG.split(completion)
    opened_by_prompt = tags[:1] == ["</think>"]
    after_closing_tags = [part for tag, part in zip(tags, rest, strict=True) if tag == "</think>"]
    return after_closing_tags if opened_by_prompt else [first, *after_closing_tags]
