"""Finding the final answer in a maths completion, and in a gold as data sets store it."""

import math
import re
from collections.abc import Callable, Iterable, Mapping
from itertools import pairwise

from .._utils.errors import InputError
from .math_literals import split_option_label
from .math_notation import MAX_LENGTH, as_number, normalize, spelling
from .tags import after_reasoning, answer_block

_BOX = re.compile(r"\\(?:boxed|fbox)(?![A-Za-z])\s*")
_BRACE = re.compile(r"\\.|[{}]", re.DOTALL)
_UNBRACED = re.compile(r"[^\s$]*")
_COMMAND = re.compile(r"\\[A-Za-z]+")
_WORD = re.compile(r"或者?|和|[^\W\d_]+")
_OR = ("or", "或", "或者")
_AND = ("and", "和")
_CONCLUSION = re.compile(r"[\s$,.;\\\])]*(?:so|thus|hence|therefore|then|which|giving)\b", re.IGNORECASE)
_ANSWER_LABEL = re.compile(r"(?<![A-Za-z])answer[*_ ]{0,4}[:：][*_\s]*", re.IGNORECASE)
# GSM8K's marker, but not a Markdown heading such as "#### Step 2" or "#### 2. Add them".
_HASHES = r"(?<!#)####(?!#) *(?![A-Za-z*# ]|\d+[.):] +[A-Za-z*])(?=\S)"
_LAST_RESORT = re.compile(rf"{_HASHES}|(?<![A-Za-z])(?i:answer is)(?![A-Za-z])[:：*_\s]*")
_DISPLAYED = re.compile(r"\$\$.*?\$\$|\\\[.*?\\\]|[^\n]*", re.DOTALL)
_LEAD_IN = re.compile(r"^(?:(?!not |[A-Za-z]*n't )[A-Za-z,']+ ){1,12}(?:is|are|equals):? ")
_AFTERTHOUGHT = re.compile(r"(?<=[\d$})\]*%])[.!] +(?=[A-Z])|,? (?:because|since) ")
_SECOND_THOUGHT = re.compile(
    r"\b(?:or|but|could|might|maybe|perhaps|possibly|also|actually|wait|no|rather|instead|alternatively)\b", re.I
)
_END_TOKENS = re.compile(r"(?:\s*<[|｜/]?[A-Za-z][\w▁]*[|｜]?>){1,8}\s*$")


def extract_math_answer(completion: str) -> str | None:
    """The final answer as written, or None if there is none.

    Only text after the reasoning counts. The last box decides, even when it is empty or cut off. Failing that the
    answer block does, then the last `Answer:` line, and then the last `#### ...` or "the answer is ...". Boxes that
    stand in one list, as in a hedge, give a list, which is right only if the gold is that list.

    Args:
        completion: The model's text.
    """
    text = after_reasoning(completion)
    answer = boxed_answer(text)
    if answer is None:
        block = answer_block(text)
        answer = stated_answer(block or text) or _first_statement(block or "")
    return answer.strip() or None


def boxed_answer(text: str) -> str | None:
    """None if the text has no box, and empty if the last one is empty or cut off."""
    return _last_boxes(text, _joins_a_list)


def stated_answer(text: str) -> str | None:
    """What follows the last `Answer:`, or failing that the last `####` or "the answer is"."""
    labels = list(_ANSWER_LABEL.finditer(text)) or list(_LAST_RESORT.finditer(text))
    line = _DISPLAYED.match(text, labels[-1].end()) if labels else None
    return _first_statement(line[0]) if line else None


def gold_math_answer(gold: object) -> str:
    """One bare string, from a number, LaTeX, a worked solution, a list of parts or verl's `reward_model` mapping."""
    answer = _gold_text(gold)
    if not normalize(answer):
        raise InputError(f"The gold {gold!r} holds no maths answer.")
    return answer


def _gold_text(gold: object) -> str:
    if isinstance(gold, Mapping):
        return next((_gold_text(gold[key]) for key in ("ground_truth", "answer", "value") if key in gold), "")
    if isinstance(gold, list | tuple):
        return ", ".join(_gold_text(part) for part in gold)
    if gold is None or (isinstance(gold, float) and math.isnan(gold)):
        return ""
    text = str(gold)
    # A solution's boxes are all parts of its answer, unless a later one is derived from an earlier one.
    boxed = _last_boxes(text, lambda between: not _CONCLUSION.match(between))
    if boxed is not None:
        return boxed.strip()
    return (answer_block(text) or stated_answer(text) or text.rpartition("####")[2]).strip()


def _read_box(text: str, start: int) -> tuple[str | None, int]:
    """The content of the box whose argument is at `start`, and where it ends. None if it is never closed."""
    if not text.startswith("{", start):
        content = _UNBRACED.match(text, start)
        assert content is not None
        return content[0], content.end()
    depth = 0
    for brace in _BRACE.finditer(text, start):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if depth == 0:
            return text[start + 1 : brace.start()], brace.end()
    return None, len(text)


def _last_boxes(text: str, belong_together: Callable[[str], bool]) -> str | None:
    """The last box, and the boxes before it for as long as the text between them passes the test, as one list."""
    starts = list(_BOX.finditer(text))
    if not starts:
        return None
    contents = [_read_box(text, starts[-1].end())[0] or ""]
    for earlier, later in reversed(list(pairwise(starts))):
        stretch = text[earlier.end() : later.start()]
        content, end = _read_box(stretch, 0)
        if not (content and contents[0] and belong_together(stretch[end:])):
            break
        contents.append(content)
    return contents[0] if len(contents) == 1 else ", ".join(_distinct(reversed(contents)))


def _distinct(parts: Iterable[str]) -> list[str]:
    """Each value once. An option's letter beside a value names the same answer again, and is left out."""
    by_value = {}
    for part in dict.fromkeys(parts):
        label, value = split_option_label(normalize(part))
        by_value[(bool(value), as_number(value) or spelling(value or label or ""))] = part
    return [part for (has_value, _), part in by_value.items() if has_value] or list(by_value.values())


def _joins_a_list(between: str) -> bool:
    words = _WORD.findall(_COMMAND.sub(" ", between).lower())
    # Leaves room for a unit before the "or" and for "maybe x =" after it, but not for a new clause.
    if any(word in _OR and i <= 2 and len(words) - i <= 4 for i, word in enumerate(words)):
        return True
    is_listed = "," in between or any(word in _AND for word in words)
    return is_listed and all(word in _AND or len(word) == 1 for word in words)


def _first_statement(text: str) -> str:
    """Without a lead-in such as "The total is", an end token, or a later remark that does not take the answer back."""
    text = text.strip()
    if len(text) > MAX_LENGTH:
        return text
    first, *rest = _AFTERTHOUGHT.split(text := _END_TOKENS.sub("", text), maxsplit=1)
    return _LEAD_IN.sub("", text if rest and _SECOND_THOUGHT.search(rest[0]) else first)
