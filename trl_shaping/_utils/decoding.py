"""A text file's bytes to text, as editors, spreadsheets and Windows save them."""

import codecs
import logging
import re

from .errors import InputError

logger = logging.getLogger(__name__)

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
# Western text in Windows-1252 has few such bytes in a row. Other scripts, and UTF-8 with a stray byte, have these.
_NOT_WESTERN = re.compile(rb"[\x80-\xff]{4}|[\xc2-\xdf][\x80-\xbf]|[\xe0-\xef][\x80-\xbf]{2}|[\x81\x8d\x8f\x90\x9d]")


def decode(raw: bytes, source: str, encoding: str | None = None) -> str:
    """With no byte-order mark, and with every line end as a line feed."""
    encoding = encoding or _guess(raw, source)
    try:
        text = raw.decode(encoding)
    except LookupError as error:
        raise InputError(f"Unknown encoding '{encoding}'.") from error
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise InputError(
            f"'{source}', line {line}: the text is not {encoding}. Save it as UTF-8, or name its encoding, as in "
            "encoding='cp1251'."
        ) from error
    text = text.removesuffix("\x1a").lstrip("\ufeff").replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise InputError(f"'{source}', line {line}: there is a NUL character, so this is not a text file.")
    return text.replace("\n\ufeff", "\n")  # byte-order marks left by joining files


def _guess(raw: bytes, source: str) -> str:
    for mark, encoding in _MARKS.items():
        if raw.startswith(mark):
            return encoding
    if len(raw) >= 2 and (raw[0] == 0) != (raw[1] == 0):
        return "utf-16-be" if raw[0] == 0 else "utf-16-le"
    try:
        raw.decode()
    except UnicodeDecodeError:
        if not _NOT_WESTERN.search(raw) and b"\0" not in raw:
            logger.warning("'%s' is not UTF-8, so it is read as Windows-1252. Name its encoding if not.", source)
            return "cp1252"
    return "utf-8"
