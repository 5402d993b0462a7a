"""Removing from a maths answer what does not change its value.

Units are removed here and not by math-verify, whose list includes `m`, `t` and `ab`, and so finds `2ab` equal to `2`.
"""

import re
from fractions import Fraction

MAX_LENGTH = 2000  # of an answer in characters; a longer one is only compared as text

_TEXT = r"\\(?:text(?:bf|it|rm|normal)?|math(?:rm|bf)|mbox)\s*"
_THOUSANDS = r"[1-9]\d{0,2}(?:[, ]\d{3})+"
_SYMBOLS = {"−": "-", "–": "-", "×": r"\times ", "·": r"\cdot ", "÷": "/", "π": r"\pi ", "∞": r"\infty "}
_SYMBOLS |= {"²": "^2", "³": "^3", "≤": r"\le ", "≥": r"\ge ", "±": r"\pm "}
_TRANSLATION = str.maketrans(_SYMBOLS) | {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)}  # and full-width forms

_DECORATION = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        (r"(?<=\d)(?:(?:,\\!|\{,\})\s*|\\,)(?=\d{3}(?!\d))", ""),  # LaTeX's digit separators
        (r"\\?\$|(?<!\\)\\[()\[\]]|`|[€£¥₹]|\\(?:euro|pounds|displaystyle|left|right)(?![A-Za-z])", ""),
        (r"(?<!\\)\\[,;:! ]|\\q?quad(?![A-Za-z])|~", " "),
        (r"\s+", " "),
        (r"^[ *_]+|(?<![\^_])[ *_.。]+$", ""),  # Markdown emphasis and a full stop
        (r"(?:\^ ?\{ ?\\circ ?\}|\^ ?\\circ|°|\\degree)(?: ?[CF]$)?", ""),
        (r"\\[dtc]frac", r"\\frac"),
        (rf"{_TEXT}\{{ ?per ?cent ?\}}|(?<=\d) per ?cent\b|(?<!\\)%", r"\\%"),
        (r" \\%", r"\\%"),
        (rf"^{_TEXT}\{{ ?([-+]?\d[^{{}}]*)\}}$", r"\1"),  # a number set as text
        (r"√ ?(\d+|[A-Za-z])", r"\\sqrt{\1}"),
    ]
]
_NUMBERS = [
    (re.compile(rf"(?:^|(?<=[^\\]\{{)|(?<==)|(?<== ))[-+]?{_THOUSANDS}(?=(?:\.\d+)?(?:$|\}}|\\%))"), r"[, ]"),
    (re.compile(r"^[-+]?\d{1,3}(?:_\d{3})+$"), r"_"),
]
_E_NOTATION = re.compile(r"(?<![A-Za-z\d.])(\d+\.?\d*|\.\d+)[eE]\+?(-?)0*(\d+)")
_MIXED_NUMBER = re.compile(r"^(-?\d+) (\d+)/(\d+)$")

_POWER = r"(?:\^(?:\d|\{-?\d\}))?"
_TEXT_UNIT = re.compile(rf"(?<=[^ =,(])(?:(?: ?(?:/|\\cdot))? ?{_TEXT}\{{(?:[^{{}}\d]|\^\d)*\}}{_POWER})+$")
_ABBREVIATION = "(?:[ckm]m|[km]g|m[lL]|km/h|m/s|mph|ft|yd|lbs?|oz|hrs?|sq)"
_WORD_UNIT = re.compile(
    rf"(?<=[\d}}])(?: ?{_ABBREVIATION}{_POWER}|(?: (?:[A-Za-z]{{3,}}|{_ABBREVIATION}|in|of|an?(?= ))\.?{_POWER})+)$"
)
_LETTER_UNIT = re.compile(rf"(?<=\d) [mgshLNJWVK]{_POWER}$")
# Words that look like a unit after a number, but change its meaning.
_NOT_A_UNIT = re.compile(
    r"\b(?:hundred|thousand|[mb]illion|trillion|dozen|half|halves|third|quarter|fifth|tenth|squared|cubed|factorial"
    r"|or|not|[ap]\.?m|pi|e|i|sin|cos|tan|log|abc|xyz)s?\b"
)

_DECIMAL = r"(?:\d+\.?\d*|\.\d+)"
_NUMBER = re.compile(
    rf"(?P<sign>[-+]?)(?:(?P<mantissa>{_DECIMAL})(?:\\(?:times|cdot)10\^(?:\{{(?P<power>-?\d{{1,3}})\}}|(?P<digit>\d)))?"
    r"|(?P<top>\d+)/(?P<bottom>\d+)|\\frac\{(?P<frac_top>-?\d+)\}\{(?P<frac_bottom>\d+)\})"
)
_SPACE_OR_TEXT = re.compile(rf"(?<!\d) | (?!\d)|{_TEXT}\{{([^{{}}]*)\}}")


def normalize(answer: str) -> str:
    """LaTeX without Markdown, delimiters, units, currency and degree signs, digit separators or e-notation."""
    if len(answer) > MAX_LENGTH:
        return answer
    text = answer.translate(_TRANSLATION)
    for pattern, replacement in _DECORATION:
        text = pattern.sub(replacement, text).strip()
    for pattern in (_TEXT_UNIT, _WORD_UNIT):
        unit = pattern.search(text)
        if unit and not _NOT_A_UNIT.search(unit[0]):
            text = text[: unit.start()].strip()
    for pattern, separator in _NUMBERS:
        for number in pattern.findall(text):
            text = text.replace(number, re.sub(separator, "", number))
    text = _E_NOTATION.sub(r"\1\\times10^{\2\3}", text)
    return _MIXED_NUMBER.sub(r"\1\\frac{\2}{\3}", text)


def without_letter_unit(answer: str) -> str:
    """`5 m` as `5`. Right only beside a plain number, since elsewhere the letter may be a variable."""
    return _LETTER_UNIT.sub("", answer)


def spelling(answer: str) -> str:
    """A normalised answer without spaces and text commands. A space between digits stays, as it parts two numbers."""
    return _SPACE_OR_TEXT.sub(lambda match: spelling(match[1] or ""), answer)


def as_number(answer: str) -> Fraction | None:
    """The exact value of a normalised answer that is a plain integer, decimal or fraction."""
    number = _NUMBER.fullmatch(spelling(answer)) if len(answer) <= MAX_LENGTH else None
    if number is None:
        return None
    if number["mantissa"]:
        value = Fraction(number["mantissa"]) * Fraction(10) ** int(number["power"] or number["digit"] or 0)
    else:
        denominator = int(number["bottom"] or number["frac_bottom"])
        if denominator == 0:
            return None
        value = Fraction(int(number["top"] or number["frac_top"]), denominator)
    return -value if number["sign"] == "-" else value
