"""The error for bad input, and checks that name its cause."""

import difflib
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager

from .secrets import redact, without_url_secrets

_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class InputError(ValueError):
    """A fault in a setting or in data. The command line prints its message without a traceback."""

    def __init__(self, message: str) -> None:
        super().__init__(printable(without_url_secrets(message)))


def printable(text: str) -> str:
    """The text with its control characters spelt out, since a terminal would obey them. Line ends and tabs stay."""
    return _CONTROL_CHARACTER.sub(lambda character: f"\\x{ord(character[0]):02x}", text)


@contextmanager
def errors_without_secrets(url: str | None) -> Iterator[None]:
    """Takes the URL's secrets out of any error. A library's client may repeat the URL in its messages."""
    try:
        yield
    except Exception as error:
        if url is None or without_url_secrets(url) == url or redact(str(error), url) == str(error):
            raise
        raise InputError(redact(str(error), url)) from None


def suggest(name: object, known: Iterable[str]) -> str:
    """A sentence with the nearest known name, or with all of them if they are few."""
    by_lower_case = {option.lower(): option for option in known}
    nearest = difflib.get_close_matches(str(name).lower(), by_lower_case, n=1)
    if nearest:
        return f"Did you mean '{by_lower_case[nearest[0]]}'?"
    if 0 < len(by_lower_case) <= 15:
        return f"Choose from: {', '.join(by_lower_case.values())}."
    return ""


def require_known(kind: str, name: object, known: Collection[str]) -> None:
    if not isinstance(name, str) or name not in known:
        raise InputError(f"Unknown {kind} '{name}'. {suggest(name, known)}".strip())


def require_positive(kind: type[int] | type[float], *, or_zero: bool = False, **settings: object) -> None:
    noun = "whole number" if kind is int else "number"
    bound = "of at least 0" if or_zero else "above 0"
    for name, value in settings.items():
        # A bool is an int in Python, but nobody means `true` as a number.
        is_number = isinstance(value, int | kind) and not isinstance(value, bool)
        is_in_range = isinstance(value, int | float) and (value > 0 or (or_zero and value == 0))
        if not (is_number and is_in_range):
            raise InputError(f"{name} must be a {noun} {bound}, but got {value!r}.")


def require_column(names: Collection[str], columns: Collection[str], needed_by: str) -> None:
    """Require at least one of `names` among `columns`."""
    if any(name in columns for name in names):
        return
    wanted = " or ".join(f"'{name}'" for name in names)
    hint = ""
    for name in names:
        nearest = difflib.get_close_matches(name, columns, n=1)
        if nearest:
            hint = f" Is '{nearest[0]}' meant to be '{name}'?"
            break
    raise InputError(f"{needed_by} needs a column {wanted}, but the data has: {', '.join(columns) or 'none'}.{hint}")
