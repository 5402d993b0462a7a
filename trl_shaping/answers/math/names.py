"""Names that an answer gives to its parts or to a function's argument. They do not change its value."""

import re

from ..words import changes_the_value
from .notation import MAX_LENGTH, normalize, without_text_commands
from .units import bare_value

_SEPARATOR = re.compile(r"(?:[,;] ?(?:and )?| and )(?![^()]*\))")
_NAME = re.compile(r"(?:[^\W\d]|\\)[^-+*/^<>=:]*[=:] ?")
_DEFINITION = re.compile(r"([A-Za-z]) ?\( ?([a-z]) ?\) ?=")
_LETTER = re.compile(r"\\(?:text|math|operatorname)\w* ?\{[^{}]*\}|\\[A-Za-z]+|[a-z]")


def values_of_parts(answer: str) -> str | None:
    """`8, 3` from `x = 8, y = 3` or from `8 red pens and 3 blue pens`. None if there are no such parts."""
    parts = _SEPARATOR.split(without_text_commands(answer)) if len(answer) <= MAX_LENGTH else []
    values = []
    for part in parts:
        name = _NAME.match(part)
        if name and not changes_the_value(name[0]):
            part = part[name.end() :]
        values.append(normalize(bare_value(normalize(part))))
    return ", ".join(values) if len(values) > 1 and values != parts else None


def with_argument_of(gold: str, answer: str) -> str:
    """`f(m) = 3m` as `f(n) = 3n`, if the gold defines `f(n)`."""
    wanted = _DEFINITION.match(gold)
    given = _DEFINITION.match(answer)
    if not (wanted and given) or wanted[1] != given[1] or wanted[2] in _LETTER.findall(answer):
        return answer
    return _LETTER.sub(lambda letter: wanted[2] if letter[0] == given[2] else letter[0], answer)
