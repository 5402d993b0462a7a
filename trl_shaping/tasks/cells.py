"""From one cell to a text, a list of options or a chat."""

import ast
import json
import math
import random
import re
import string
from collections.abc import Mapping
from typing import Any, NamedTuple

from .._utils.errors import InputError, require_known
from ..answers.transcript import Text
from .responses_api import request_as_chat
from .table import NumberCell, check_limits

_SPREADSHEET_ERROR = re.compile(r"#(?:NAME\?|VALUE!|REF!|DIV/0!|ERROR!)")
# "A.D. 100", "1.5", "1:2" and "(1) and (2)" must not pass for labelled options.
_LABEL_MARK = r"[)\]）、．：] *|[.:] +|(?<=[A-Z])[.:](?![A-Z]\b)"
_OPTION_LABEL = re.compile(
    rf"[(\[（]?([A-Za-z]|\d\d?) ?(?:{_LABEL_MARK})(?!only\b|and\b|or\b|[(（]\w[)）]| )(.+)", re.DOTALL
)
_CHAT_AS_TEXT = re.compile(r"""\[\s*\{\s*["'](?:role|content)["']|\{\s*["']input["']\s*:\s*\[\s*\{""")
_ROLES = ("system", "developer", "user", "assistant", "tool", "function", "ipython")
_THOUSANDS = r"[1-9]\d{0,2}(?:[. \u00a0\u202f]\d{3})+"
COMMA_DECIMAL = re.compile(rf"[-+]?(?:\d+|{_THOUSANDS}),\d+(?:[eE][-+]?\d+)?")


class Options(NamedTuple):
    texts: list[str]
    # These are the data's own labels, which its golds use.
    labels: list[str] | None = None
    # These are the texts with their own labels, which a gold may copy.
    as_written: list[str] | None = None


def is_blank(value: object) -> bool:
    return value is None or value == [] or (isinstance(value, str) and not value.strip()) or _is_nan(value)


def text_of(value: object, what: str) -> str:
    if is_blank(value):
        raise InputError(f"the {what} is empty")
    if isinstance(value, list | Mapping):
        raise InputError(f"the {what} must be text, but is {value!r:.80}")
    if isinstance(value, float) and math.isinf(value):
        raise InputError(f'the {what} is not a finite number. If infinity is meant, write it as the text "\\\\infty"')
    if isinstance(value, float) and value.is_integer() and abs(value) < 1e15:
        value = int(value)
    text = str(value).replace("\r\n", "\n").strip()
    if _SPREADSHEET_ERROR.fullmatch(text):
        raise InputError(f"the {what} is {text}, which a spreadsheet has put in place of the value")
    return text


def unpacked(value: object) -> Any:
    """A list or a mapping that a CSV holds as JSON or as Python wrote it. Anything else comes back as it is."""
    if not (isinstance(value, str) and value.lstrip().startswith(("[", "{"))):
        return value
    for parse in (json.loads, _python_literal):
        try:
            parsed = parse(value.strip())
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
        check_limits(parsed)
        return parsed if isinstance(parsed, list | dict) else value
    return value


def prompt_of(value: object) -> Text:
    if is_blank(value):
        raise InputError("the prompt is empty")
    if isinstance(value, str) and not _CHAT_AS_TEXT.match(value):
        return value
    chat = request_as_chat(unpacked(value))
    if not (isinstance(chat, list) and all(map(_is_message, chat))):
        raise InputError(f"the prompt must be text or messages with a role and content, but is {value!r:.80}")
    chat = [{**message, "role": str(message["role"]).strip().lower()} for message in chat]
    for message in chat:
        # A chat template may silently leave out a message with any other role.
        require_known("role", message["role"], _ROLES)
    user_messages = [message for message in chat if message["role"] == "user"]
    if not any(map(_has_content, user_messages[-1:] or chat)):
        raise InputError("the prompt is empty")
    return chat


def with_decimal_point(text: str, decimal: str | None) -> str:
    """A number that is written with this decimal mark, as Python writes it. Any other text stays."""
    is_typed = decimal == "," and not isinstance(text, NumberCell)
    if is_typed and (COMMA_DECIMAL.fullmatch(text) or re.fullmatch(rf"[-+]?{_THOUSANDS}", text)):
        return re.sub(r"[.\s]", "", text).replace(",", ".")
    return text


def options_of(*cells: object) -> Options:
    """The options from a cell for each, or from one cell that lists them. A row may have none, or 2 to 26."""
    values = list(cells)
    labels = None
    if len(cells) == 1 and not is_blank(cells[0]):
        values, labels = _listed(unpacked(cells[0]))
    while values and is_blank(values[-1]):
        values.pop()
    if len(values) == 1 or len(values) > len(string.ascii_uppercase):
        raise InputError(f"there must be 2 to 26 options, but there are {len(values)}")
    texts = [text_of(value, f"option {string.ascii_uppercase[i]}") for i, value in enumerate(values)]
    matches = [_OPTION_LABEL.fullmatch(text) for text in texts]
    marks = [match[1].upper() if match else None for match in matches]
    letters = list(string.ascii_uppercase[: len(texts)])
    numbers = list(map(str, range(1, len(texts) + 1)))
    bare = texts
    if marks in (letters, numbers):
        bare = [match[2] for match in matches if match]
    if labels:
        labels = list(map(str, labels[: len(texts)]))
    return Options(bare, labels, texts)


def shuffled_options(question: object, correct: object, *wrong: object) -> tuple[Options, str]:
    """The right and the wrong answers as options, and the right ones' letters. The order depends only on the texts."""

    def texts(cell: object, what: str) -> list[str]:
        listed = unpacked(cell)
        parts = listed if isinstance(listed, list) and len(wrong) == 1 else [cell]
        return [text_of(part, what) for part in parts if what == "answer" or not is_blank(part)]

    right = texts(correct, "answer")
    mixed = sorted({*right, *(text for cell in wrong for text in texts(cell, "wrong answer"))})
    random.Random(str([question, mixed])).shuffle(mixed)
    if not 2 <= len(mixed) <= len(string.ascii_uppercase):
        raise InputError(f"there must be 2 to 26 options, but there are {len(mixed)}")
    return Options(mixed), ", ".join(string.ascii_uppercase[i] for i, text in enumerate(mixed) if text in right)


def _is_message(value: object) -> bool:
    return isinstance(value, Mapping) and "role" in value and "content" in value


def _has_content(message: Mapping[str, Any]) -> bool:
    parts = message["content"] if isinstance(message["content"], list) else [message["content"]]
    for part in parts:
        # A part of another type than text, such as an image, is content too.
        is_text_block = isinstance(part, Mapping) and part.get("type") in (None, "text")
        if not is_blank(part.get("text") if is_text_block else part):
            return True
    return False


def _listed(value: object) -> tuple[list[Any], list[Any] | None]:
    """The options in one cell, and their labels if the cell has any."""
    if isinstance(value, list) and all(isinstance(part, Mapping) and {"text", "label"} <= set(part) for part in value):
        value = {"text": [part["text"] for part in value], "label": [part["label"] for part in value]}
    if isinstance(value, list) and value and all(isinstance(part, Mapping) for part in value):
        # Parquet gives every mapping all the keys, with nulls where it had none.
        pairs = [(label, text) for part in value for label, text in part.items() if text is not None]
        # NeMo Gym has a mapping with one key for each option.
        if len(dict(pairs)) == len(pairs) == len(value):
            value = dict(pairs)
    if isinstance(value, Mapping) and isinstance(value.get("text"), list):
        return list(value["text"]), value.get("label")
    if isinstance(value, Mapping):
        labels = [label for label in value if value[label] is not None]
        # Sorting by length first puts "10" after "9".
        labels.sort(key=lambda label: (len(str(label)), str(label)))
        return [value[label] for label in labels], labels
    if isinstance(value, list):
        return list(value), None
    raise InputError(f'the options must be a list such as ["x", "y"], or have a column each, but are {value!r:.80}')


def _python_literal(text: str) -> Any:
    # NumPy prints an array with no commas, and Python would join its texts into one.
    if re.search(r"""['"]\s+['"]""", text):
        raise ValueError
    return ast.literal_eval(text)


def _is_nan(value: object) -> bool:
    return isinstance(value, float) and math.isnan(value)
