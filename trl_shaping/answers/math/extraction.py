"""Finding the final answer in a maths completion, and in a gold as data sets store it."""

import json
import math
import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from itertools import pairwise
from typing import NamedTuple

from ..._utils.errors import InputError
from ..parts import final_reply
from ..tags import ANSWER_BLOCK
from ..words import INITIALS, LABELS, STATEMENTS
from .literals import split_option_label
from .notation import MAX_LENGTH, as_number, normalize, spelling

_BOX = re.compile(r"\\(?:boxed|fbox)(?![A-Za-z])\s*")
_EMPTY_BOX = re.compile(rf"{_BOX.pattern}\{{\s*\}}")
_FLAT_GROUP = re.compile(r"\{([^{}\\]*)\}")
_BRACE = re.compile(r"\\.|[{}]", re.DOTALL)
_UNBRACED = re.compile(r"[^\s$]*")
_COMMAND = re.compile(r"\\[A-Za-z]+")
_WORD = re.compile(r"或者?|和|[^\W\d_]+")
_OR = ("or", "或", "或者")
_AND = ("and", "和")
_CONCLUSION = re.compile(r"[\s$,.;\\\])]*(?:so|thus|hence|therefore|then|which|giving)\b", re.IGNORECASE)
_LABEL = rf"(?:{LABELS})[*_ ]{{0,4}}[:：]"
# GSM8K's marker, but not a Markdown heading such as "#### Step 2" or "#### 2. Add them".
_HASHES = r"(?<!#)####(?!#) *(?![^\W\d_]|[*# ]|\d+[.):] +[A-Za-z*])(?=\S)"
# A label starts a line or a sentence. Elsewhere, as in "to check the answer: ...", it is a loose phrase.
_SENTENCE_START = r"(?:^|[.!?] |。)[-#>*_ ]{0,8}(?:the |my )?"
_EXPLICIT = re.compile(
    rf"(?:{_SENTENCE_START}(?:{_LABEL}|(?:{STATEMENTS})[:：])|final {_LABEL})[*_\s]*|{_HASHES}", re.I | re.M
)
# A text with none of these has no label, and this test is far faster than the whole pattern.
_EXPLICIT_HINT = re.compile("[:：#]")
# The lookahead only saves time, by ruling out most places with one test.
_LOOSE = re.compile(rf"(?=[{INITIALS}])(?:{_LABEL}|(?:{STATEMENTS})[:：]?)[*_\s]*", re.IGNORECASE)
_DISPLAYED = re.compile(r"\$\$.*?\$\$|\\\[.*?\\\]|[^\n]*", re.DOTALL)
_LEAD_IN = re.compile(r"^(?:[A-Za-z,']+ ){1,12}(?:is|are|equals):? ")
_DENIAL = re.compile(r"\b(?:not|never|cannot|false|wrong|incorrect|nobody|neither)\b|n't ", re.IGNORECASE)
_AFTERTHOUGHT = re.compile(r"(?<=[\d$})\]*%])[.!] +(?=[A-Z])|,? (?:because|since) ")
_SECOND_THOUGHT = re.compile(
    r"\b(?:or|but|could|might|maybe|perhaps|possibly|also|actually|wait|no|rather|instead|alternatively)\b", re.I
)
_END_TOKENS = re.compile(r"(?:\s*<[|｜/]?[A-Za-z][\w▁]*[|｜]?>){1,8}\s*$")


class FinalAnswer(NamedTuple):
    """`value` is `written` without a lead-in or a later remark. After a label, `rest` is all the text that follows."""

    value: str = ""
    written: str = ""
    rest: str = ""


class _Box(NamedTuple):
    content: str
    start: int
    end: int


def extract_math_answer(completion: str) -> str | None:
    """The final answer as written, or None if there is none.

    Only the reply after the reasoning counts, without tool calls and their results. Its last explicit answer decides:
    a box, even one that is empty or cut off, an answer block, an `Answer:` line or `#### ...`. With none of those, the
    last "the answer is ..." does. Boxes that stand in one list, as in a hedge, give a list, which is right only if
    the gold is that list.

    Args:
        completion: The model's text.
    """
    return final_answer(completion).value or None


def final_answer(completion: str) -> FinalAnswer:
    reply = final_reply(completion)
    return _explicit_answer(reply) or _stated(reply, _LOOSE) or FinalAnswer()


def boxed_answer(text: str) -> str | None:
    """None if the text has no box, and empty if the last one is empty or cut off."""
    box = _last_boxes(text, _joins_a_list)
    return box.content if box else None


def gold_math_answer(gold: object) -> str:
    """One bare string, from a number, LaTeX, a worked solution, a list of parts or verl's `reward_model` mapping."""
    answer = _gold_text(gold)
    if not re.search(r"[^\s$]", answer):
        raise InputError(f"The gold {gold!r} holds no maths answer.")
    return answer


def _gold_text(gold: object) -> str:
    if isinstance(gold, Mapping):
        for key in ("ground_truth", "answer", "value"):
            if key in gold:
                return _gold_text(gold[key])
        return ""
    gold = json_list(gold)
    if isinstance(gold, list | tuple):
        parts = list(map(_gold_text, gold))
        is_matrix = len(gold) > 1 and all(isinstance(row, list | tuple) and len(row) > 1 for row in gold)
        if is_matrix:
            return "[[" + "], [".join(parts) + "]]"
        return ", ".join(parts)
    if gold is None or (isinstance(gold, float) and math.isnan(gold)):
        return ""

    text = str(gold).strip()
    # A solution's boxes are all parts of its answer, unless a later one is derived from an earlier one.
    box = _last_boxes(text, lambda between: not _CONCLUSION.match(between))
    if box:
        return box.content
    blocks = ANSWER_BLOCK.findall(final_reply(text))
    if blocks:
        return str(blocks[-1]).strip()
    stated = _stated(text, _EXPLICIT) or _stated(text, _LOOSE)
    if stated:
        return stated.value
    if text.count("#") == 4:
        return text.rpartition("####")[2].strip()
    return text


def json_list(gold: object) -> object:
    """A list of texts that is written as JSON, as in Skywork-OR1. Anything else stays, so `[2, 9]` is an interval."""
    if isinstance(gold, str) and re.match(r'\s*\[\s*"', gold):
        with suppress(ValueError, RecursionError):
            return json.loads(gold)
    return gold


def _explicit_answer(text: str) -> FinalAnswer | None:
    blocks = list(ANSWER_BLOCK.finditer(text)) if "<answer>" in text else []
    block = blocks[-1] if blocks else None
    box = _last_boxes(text, _joins_a_list)
    # A label counts only if it comes after both.
    end_of_both = max(block.end() if block else 0, box.end if box else 0)
    stated = _stated(text, _EXPLICIT, end_of_both)
    if stated:
        return stated
    if box and not (block and block.start() > box.start):
        if not _EMPTY_BOX.match(text, box.start):
            return FinalAnswer(box.content, box.content)
        # An empty box takes back an earlier box, but beside another kind of answer it is only a mention.
        earlier = text[: box.start]
        if _BOX.search(earlier):
            return FinalAnswer()
        return _explicit_answer(earlier) or FinalAnswer()
    if block is None:
        return None
    stated = _stated(block[1], _EXPLICIT) or _stated(block[1], _LOOSE)
    return FinalAnswer(stated.value if stated else _first_statement(block[1]), block[1].strip())


def _stated(text: str, labels: re.Pattern[str], start: int = 0) -> FinalAnswer | None:
    """What follows the last label that has anything after it."""
    if labels is _EXPLICIT and not _EXPLICIT_HINT.search(text, start):
        return None
    for label in reversed(list(labels.finditer(text, start))[-2:]):
        line = _DISPLAYED.match(text, label.end())
        if line and line[0].strip():
            return FinalAnswer(_first_statement(line[0]), _without_end_tokens(line[0]), text[label.end() :])
    return None


def _read_box(text: str, start: int) -> tuple[str | None, int]:
    """The content of the box whose argument is at `start`, and where it ends. None if it is never closed."""
    if not text.startswith("{", start):
        content = _UNBRACED.match(text, start)
        assert content is not None
        return content[0], content.end()
    simple = _FLAT_GROUP.match(text, start)
    if simple:
        return simple[1], simple.end()
    depth = 0
    for brace in _BRACE.finditer(text, start):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if depth == 0:
            return text[start + 1 : brace.start()], brace.end()
    return None, len(text)


def _last_boxes(text: str, belong_together: Callable[[str], bool]) -> _Box | None:
    """The last box, and the boxes before it for as long as the text between them passes the test, as one list."""
    starts = list(_BOX.finditer(text))
    if not starts:
        return None
    last, last_end = _read_box(text, starts[-1].end())
    contents = [last or ""]
    for earlier, later in reversed(list(pairwise(starts))):
        stretch = text[earlier.end() : later.start()]
        content, end = _read_box(stretch, 0)
        if not (content and contents[0] and belong_together(stretch[end:])):
            break
        contents.append(content)
    listed = contents[0] if len(contents) == 1 else ", ".join(_distinct(reversed(contents)))
    return _Box(listed.strip(), starts[-1].start(), last_end)


def _distinct(parts: Iterable[str]) -> list[str]:
    """Each value once. An option's letter beside a value names the same answer again, and is left out."""
    by_value = {}
    for part in dict.fromkeys(parts):
        label, value = split_option_label(normalize(part))
        by_value[(bool(value), as_number(value) or spelling(value or label or ""))] = part
    return [part for (has_value, _), part in by_value.items() if has_value] or list(by_value.values())


def _joins_a_list(between: str) -> bool:
    words = _WORD.findall(_COMMAND.sub(" ", between).lower())
    # There may be a unit before the "or", and "maybe x =" after it, but no new clause.
    if any(word in _OR and i <= 2 and len(words) - i <= 4 for i, word in enumerate(words)):
        return True
    is_listed = "," in between or any(word in _AND for word in words)
    return is_listed and all(word in _AND or len(word) == 1 for word in words)


def _without_end_tokens(text: str) -> str:
    return (text if len(text) > MAX_LENGTH else _END_TOKENS.sub("", text)).strip()


def _first_statement(text: str) -> str:
    """The bare answer.

    It loses a lead-in such as "The total is", an end token, and any later remark that does not take the answer back.
    """
    text = text.strip()
    if len(text) > MAX_LENGTH:
        return text
    text = _without_end_tokens(text)
    first, *rest = _AFTERTHOUGHT.split(text, maxsplit=1)
    text = text if rest and _SECOND_THOUGHT.search(rest[0]) else first
    lead_in = _LEAD_IN.match(text)
    return text[lead_in.end() :] if lead_in and not _DENIAL.search(lead_in[0]) else text
