"""The words around a maths answer: units and sentences, which go, and words that change its value, which stay.

Units are removed here and not by math-verify, whose list includes `m`, `t` and `ab`, and so finds `2ab` equal to `2`.
"""

import re

from ..words import SCALES, UNSPACED, changes_the_value, measures_in

TEXT = r"\\(?:text(?:bf|it|rm|sf|tt|normal)?|math(?:rm|bf)|mbox)\s*"

_SCALED = {
    power: re.compile(rf"^(-?(?:\d+,\d\d?|[\d.]+)) ?(?:{TEXT}\{{ ?(?:{names}) ?\}}|(?:{names}))", re.IGNORECASE)
    for power, names in SCALES.items()
}

_POWER = r"(?:\^(?:-?\d|\{-?\d\}))?+"
_JOIN = r"(?: ?(?:[/*]|\\cdot) ?| ?\(|\)| )"
# Bold letters are vectors, so \mathbf marks no unit.
_AS_TEXT = r"\\(?:text(?:bf|it|rm|normal)?|mathrm|mbox) ?\{(?:\^-?\d|\^\{-?\d\}|[^{}\d])*+\}"
_ABBREVIATION = "(?:[ckmn]m|[km]g|m[lL]|km/h|m/s|mph|ft|yd|mi|lbs?|oz|hrs?|sq|Hz|kW|kJ|Pa|eV)(?![A-Za-z])"
_WORD = rf"(?:(?<![A-Za-z\d\\])[^\W\d_]{{3,}}+\.?|(?<= )[а-яё]++\.?|[{UNSPACED}]++|{_ABBREVIATION}\.?)"
_SYMBOL = r"(?:(?:\\mu ?|[μµkMG])?(?:[mgshLNJWVK](?![A-Za-z])|\\Omega|Ω))"
_FIRST = rf"(?:{_AS_TEXT}|{_WORD}|(?<= )in\b\.?|(?<= \(){_SYMBOL}|\\frac\{{{_AS_TEXT}\}}\{{{_AS_TEXT}{_POWER}\}})"
_LATER = rf"(?:{_FIRST}|{_SYMBOL}|(?<= )(?:of|an?)\b)"
_AFTER_A_VALUE = r"(?:(?<=[\d}%)])|(?<=\\pi))"
_UNIT = re.compile(rf"{_AFTER_A_VALUE}(?: \(| ?/ ?| |(?<!pi)){_FIRST}{_POWER}(?:{_JOIN}*+{_LATER}{_POWER})*+\)?$")
_SYMBOL_UNIT = re.compile(rf"(?<=[\d}}]) \(?{_SYMBOL}{_POWER}(?:{_JOIN}++{_LATER}{_POWER})*+\)?$")
_ORDINAL = re.compile(
    rf"(?<![^ ])(\d+)(?:\^\{{(?:{TEXT}\{{ ?ORD\}}| ?ORD)\}}|\^?{TEXT}\{{ ?ORD\}}|ORD)(?![^ \\])".replace(
        "ORD", "(?:st|nd|rd|th)"
    )
)

_PROSE_WORD = r"(?:[^\W\d_]{2,}+(?:['’-][^\W\d_]++)*+|I(?:['’][a-z]++)?|[AaÀàéА-я])"
_OPENING_WORDS = rf"(?:{_PROSE_WORD}[,:;]? |[{UNSPACED}]++)*+"
_CLOSING_WORDS = rf"(?:[,.;!]? {_PROSE_WORD}(?![^ ,.;!]))*+"
_SENTENCE = re.compile(rf"({_OPENING_WORDS})((?:[-+.\d]|\\frac|\\sqrt).*?)({_CLOSING_WORDS})[.!]?")


def split_unit(answer: str) -> tuple[str, str]:
    """The value and any unit at its end, such as `miles/hour` or `(apples)`. `9th` and `2 million` become numbers."""
    answer = _ORDINAL.sub(r"\1", answer)
    for power, scaled in _SCALED.items():
        number = scaled.match(answer)
        if number:
            answer = rf"{number[1].replace(',', '.')}\times10^{{{power}}}{answer[number.end() :]}"
    unit = _UNIT.search(answer)
    value = answer[: unit.start()].strip() if unit else ""
    # A text such as "x is even" has no number, and so no unit.
    has_number = re.search(r"\d|\\pi", value)
    if unit and has_number and not changes_the_value(f"1{unit[0]}"):
        return value, unit[0]
    return answer, ""


def units_differ(unit: str, other: str) -> bool:
    """Units are not converted. One may leave a part out, as "degrees" does of "degrees Celsius"."""
    if not (unit and other):
        return False
    ours = measures_in(unit)
    theirs = measures_in(other)
    if not (ours <= theirs or theirs <= ours):
        return True
    # An area is not a volume, but m/s^2 agrees with m s^{-2}.
    powers = [set(re.findall(r"\d", text)) - {"1"} for text in (unit, other)]
    return all(powers) and powers[0] != powers[1]


def bare_value(answer: str) -> str:
    """The value in a sentence, or before a one-letter unit: `She keeps 5 of them` and `5 m` are `5`.

    That is right only beside a plain number, since elsewhere a letter may be a variable and a word part of the answer.
    """
    sentence = _SENTENCE.fullmatch(re.sub(rf"{TEXT}\{{([^{{}}]*)\}}", r" \1 ", answer).replace("  ", " ").strip())
    if sentence and (sentence[1] or sentence[3]) and not changes_the_value(f"{sentence[1]}1{sentence[3]}"):
        # In "2 ab", the letters are variables and no word.
        is_variable = not sentence[1] and len(sentence[3].split()) == 1 and len(sentence[3].strip()) < 3
        answer = answer if is_variable else sentence[2]
    unit = _SYMBOL_UNIT.search(answer)
    return answer[: unit.start()] if unit and not changes_the_value(unit[0]) else answer
