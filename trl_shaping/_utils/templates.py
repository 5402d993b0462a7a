"""Filling in prompt templates. `str.format` would not do, because prompts are full of LaTeX braces."""

import re
from collections.abc import Collection

from .errors import InputError, suggest

_FIELD = re.compile(r"\{([a-z_]+)\}")
# Braces after a letter or a brace are the argument of a LaTeX command, and no field.
_LIKELY_FIELD = re.compile(r"(?<![A-Za-z}])\{([A-Za-z_]{3,})\}")


def fill(template: str, **values: str) -> str:
    """Fills in all fields in one pass, so that braces in a value stay as they are."""
    return _FIELD.sub(lambda field: values.get(field[1], field[0]), template)


def check_template(setting: str, template: object, required: Collection[str], optional: Collection[str] = ()) -> None:
    if not isinstance(template, str):
        raise InputError(f"{setting} must be text, but got {template!r}. In YAML, put it in quotation marks.")
    known = [*required, *optional]
    for field in _LIKELY_FIELD.findall(template):
        if field not in known:
            raise InputError(f"{setting} has the unknown field {{{field}}}. {suggest(field, known)}")
    for field in required:
        if f"{{{field}}}" not in template:
            raise InputError(f"{setting} must contain {{{field}}}.")
