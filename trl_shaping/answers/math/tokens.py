"""Golds that are not one expression, such as dates, grids and sentences. They are compared token by token.

math-verify would read `5 2 7` as a sum, a date as a subtraction and a word as a product.
"""

import re
from itertools import zip_longest

from ..words import LETTER, UNSPACED, content_words, unit_name, words_in
from .notation import normalize, without_text_commands

_TOKEN = re.compile(rf"\d+(?:\.\d+)?|\\[A-Za-z]+|{LETTER}+|[^\s,;]")
# The digits and words in these belong to a command, a name or a list, and are no operands.
_NOT_OPERANDS = re.compile(r"\\(?:begin|end|operatorname)\{\w+\}|_\{[^{}]*\}|[_^] ?\w|\\frac ?\d ?\d|\b(?:and|or)\b")
_NUMBERS_SIDE_BY_SIDE = re.compile(
    rf"\d(?:[ '\"]+| ?(?:{LETTER}|[{UNSPACED}])+[ ,.]*)-?(?<![A-Za-z]-)(?<! -)\d|\d\.\d+\.\d"
)
_DATE_OR_RANGE = re.compile(r"[\d.]+(?:-[\d.]+)+|\d+/\d+/\d+|.*[-/]0\d.*")
_FREE_WORD = re.compile(rf"(?<![-+*/=<>^\\\w])(?<![-+*/=<>^] ){LETTER}{{3,}}+(?! ?[-+*/=<>^(\w](?<! \w))|[{UNSPACED}]")
_NOT_MATHS = re.compile(r"""["#@?→]|->|(?<![\w}])'""")


def is_expression(gold: str) -> bool:
    """Whether a normalised gold without its unit is one expression. A list, an equation and a matrix count as one."""
    # Three letters may be a product, such as mgh.
    if re.fullmatch(r"[A-Za-z]{3}", gold):
        return True
    text = _NOT_OPERANDS.sub("_", without_text_commands(gold))
    is_arithmetic = not (has_numbers_side_by_side(gold) or _DATE_OR_RANGE.fullmatch(text))
    return is_arithmetic and not (_FREE_WORD.search(text) or _NOT_MATHS.search(text))


def has_numbers_side_by_side(answer: str) -> bool:
    """Whether two numbers have no operator between them, as in `7 2` and `3 ft 5`."""
    text = re.sub(r"\\[A-Za-z]+", "_", _NOT_OPERANDS.sub("_", without_text_commands(answer)))
    return _NUMBERS_SIDE_BY_SIDE.search(text) is not None


def tokens(text: str) -> list[str]:
    """Numbers, words and signs. A word's case, a unit's spelling, commas and spacing do not count."""
    found = _TOKEN.findall(without_text_commands(text))
    return [unit_name(token.lower()) if len(token) > 1 and token[0] != "\\" else token for token in found]


def differ_in_one_number(gold: str, answer: str) -> bool:
    """Whether all else is the same, and the two have as many decimal places, so that neither is a rounding."""
    pairs = [(one, other) for one, other in zip_longest(tokens(gold), tokens(answer), fillvalue="") if one != other]
    if len(pairs) != 1 or not all(token[:1].isdecimal() for token in pairs[0]):
        return False
    one = pairs[0][0].lstrip("0")
    other = pairs[0][1].lstrip("0")
    return one != other and len(one.partition(".")[2]) == len(other.partition(".")[2])


def new_words(answer: str, gold: str, question: str) -> list[str]:
    """The words that are no unit, and in neither the gold nor the question. A product of the gold's letters is none."""
    known_text = f"{gold} {question}".lower()
    known = set(words_in(known_text))
    variables = set("".join(words_in(normalize(gold))).lower())

    def is_known(word: str) -> bool:
        if re.match(f"[{UNSPACED}]", word):
            return word in known_text
        is_product = word.isascii() and (len(word) == 1 or (set(word) <= variables and is_expression(normalize(gold))))
        return word in known or is_product

    words = content_words(re.sub(r"\\(?:begin|end)\{\w+\}", " ", answer))
    return [word for word in words if not is_known(word.lower())]
