"""Answers that are not expressions, and that math-verify would read as if they were.

It drops a numeral's base and a letter's case, and takes a time of day for a division and a word for a product.
"""

import re
from fractions import Fraction
from itertools import count

from .notation import spelling
from .units import TEXT

_BASE_NAMES = dict(
    zip(("two", "three", "four", "five", "six", "seven", "eight", "nine", "ten"), count(2), strict=False)
)
_BASED = re.compile(r"(?<![\w\\])(?<!_\{)\(?((?:\d|[A-F]+\d)[\dA-Fa-f.]*)\)?_(?:\{(?:base)?\(?(\w+)\)?\}|(\d+))")
_CLOCK = re.compile(r"(\d{1,2}):([0-5]\d)(?::([0-5]\d))?(?:([ap])\.?m\.?)?|(\d{1,2})([ap])\.?m\.?")
_RATIO = re.compile(r"\d+(?:\.\d+)?(?::\d+(?:\.\d+)?){2,}")
_WORDS = re.compile(r"[^\d\\^_+*/<>]*")
_LONG_WORD = re.compile(r"[^\W\d_]{3}|\b(?:[A-Z][a-z]|no|on)\b")
_TOKEN = re.compile(rf"(?:{TEXT}|\\begin|\\end)\{{[^{{}}]*\}}|\\[A-Za-z]+|[A-Za-z]")
_OPTION_LABEL = re.compile(
    rf"(?:{TEXT}\{{ ?\(?([A-J])[).:] ?\}} ?|\(([A-J])\)(?: |$)|([A-J])[).:] |{TEXT}\{{ ?\(([A-J])\) (?=[^{{}}]*\}}$))"
)


def split_option_label(answer: str) -> tuple[str | None, str]:
    """The letter and the value of an answer such as `(C) 18`. The value is empty if there is only a label."""
    label = _OPTION_LABEL.match(answer)
    if label is None:
        return (answer, "") if re.fullmatch("[A-J]", answer) else (None, answer)
    value = answer[label.end() :].strip()
    is_one_of_several = _OPTION_LABEL.search(value)
    is_part_of_a_formula = re.match(r"[-+=,] |[,=]|(?:\\text\{ ?)?(?:or|and)\b", value)
    if is_one_of_several or is_part_of_a_formula:
        return None, answer
    # The fourth form opens a brace that closes after the value.
    if label[4]:
        value = value.removesuffix("}")
    return label[label.lastindex or 0], value


def literal_verdict(gold: str, answer: str) -> bool | None:
    """Whether two normalised answers are equal, or None if that is for their values to decide."""
    for compare in (_compare_bases, _compare_clocks, _compare_ratios, _compare_words):
        verdict = compare(gold, answer)
        if verdict is not None:
            return verdict
    return None


def is_literal(answer: str) -> bool:
    return _compare_clocks(answer, answer) is not None or _compare_words(answer, answer) is not None


def _compare_bases(gold: str, answer: str) -> bool | None:
    """An answer may leave the base out, since the question gives it, but must not name another."""
    golds = _numerals(gold)
    answers = _numerals(answer)
    if {numeral for numeral in answers if numeral[1] != "10"} - set(golds):
        return False
    if golds and _BASED.fullmatch(spelling(gold)):
        digits = _BASED.sub(r"\1", spelling(answer)).upper().rpartition("=")[2]
        return digits == golds[0][0] and answers in ([], golds)
    return None


def _numerals(text: str) -> list[tuple[str, str]]:
    bases = [(found[1].upper(), found[2] or found[3]) for found in _BASED.finditer(spelling(text))]
    return [(digits, str(_BASE_NAMES.get(base, base))) for digits, base in bases]


def _compare_clocks(gold: str, answer: str) -> bool | None:
    clocks = [_CLOCK.fullmatch(spelling(text).lower()) for text in (gold, answer)]
    # 9:16 may be a ratio, but 1:05 and 4:20 p.m. can only be times.
    if clocks[0] is None or clocks[1] is None:
        is_time = any(clock and (clock[4] or clock[6] or clock[2].startswith("0")) for clock in clocks)
        return False if is_time else None
    gold_time, gold_half = _time(clocks[0])
    time, half = _time(clocks[1])
    # The gold does not say which half of the day it means, so either will do.
    if half and not gold_half and gold_time[0] <= 12:
        return (gold_time[0] % 12, *gold_time[1:]) == (time[0] % 12, *time[1:])
    return gold_time == time


def _time(clock: re.Match[str]) -> tuple[tuple[int, int, int], str | None]:
    """The hour, minute and second on the 24-hour clock, and "a" or "p" if the text has one."""
    hour = int(clock[1] or clock[5])
    half = clock[4] or clock[6]
    if half:
        hour = hour % 12 + (12 if half == "p" else 0)
    return (hour, int(clock[2] or 0), int(clock[3] or 0)), half


def _compare_ratios(gold: str, answer: str) -> bool | None:
    """Compares ratios of three or more terms. As divisions, 1:2:3 would equal 1:3:2 and 1:6."""
    texts = [spelling(text) for text in (gold, answer)]
    if all(text.count(":") < 2 for text in texts):
        return None
    if not all(map(_RATIO.fullmatch, texts)):
        return False
    golds = list(map(Fraction, texts[0].split(":")))
    answers = list(map(Fraction, texts[1].split(":")))
    return [part * sum(answers) for part in golds] == [part * sum(golds) for part in answers] and any(answers)


def _compare_words(gold: str, answer: str) -> bool | None:
    """Two lists of words, whatever the case. A longer one keeps its order, unless the gold joins it with "and"."""
    texts = [re.sub(rf"{TEXT}\{{([^{{}}]*)\}}", r"\1", text) for text in (gold, answer)]
    if not all(_WORDS.fullmatch(text) and _LONG_WORD.search(text) for text in texts):
        return None
    # An equation's sides may be swapped, so only its set of words is compared here.
    if any("=" in text for text in texts):
        words = [set(re.findall(r"\w{3,}", text.lower())) for text in texts]
        return None if words[0] == words[1] else False
    items = [[re.sub(r"\W", "", item) for item in re.split(r",? and |,", text.lower())] for text in texts]
    is_set = not texts[0].startswith("(") and (" and " in texts[0] or len(items[0]) == 2)
    return sorted(items[0]) == sorted(items[1]) if is_set else items[0] == items[1]


def with_cases_apart(gold: str, answer: str) -> tuple[str, str]:
    """math-verify reads R as r. Where one of the two texts has both, the capital gets a name of its own."""
    both = set()
    for text in (gold, answer):
        letters = {token for token in _TOKEN.findall(text) if len(token) == 1}
        both |= {letter for letter in letters if letter.isupper() and letter.lower() in letters}

    def renamed(text: str) -> str:
        return _TOKEN.sub(lambda token: rf"\text{{capital{token[0]}}}" if token[0] in both else token[0], text)

    return renamed(gold), renamed(answer)
