"""Decoding the bytes of a text file."""

import json

from .errors import InputError


def decode(raw: bytes, origin: str, encoding: str | None = None) -> str:
    """By default the bytes are UTF-8, UTF-16 or UTF-32. The text has no byte-order mark, and ends lines with "\\n"."""
    try:
        text = raw.decode(encoding or json.detect_encoding(raw))
    except LookupError as error:
        raise InputError(f"Unknown encoding '{encoding}'.") from error
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise InputError(
            f"'{origin}', line {line}: the text is not {encoding or error.encoding}. Save it as UTF-8. For a file of "
            "questions you can instead name its encoding, which is likely encoding='cp1252' if it is from Windows."
        ) from error
    # Old Windows tools end a file with Ctrl-Z, and a CSV writer in text mode doubles the carriage return.
    text = text.removesuffix("\x1a").lstrip("\ufeff")
    text = text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise InputError(f"'{origin}', line {line}: there is a NUL character, so this is not a text file.")
    # Files that were joined have a byte-order mark at the start of each part.
    return text.replace("\n\ufeff", "\n")
