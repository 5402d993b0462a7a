"""The words of words.toml, as patterns."""

import re
import tomllib
from collections.abc import Iterable
from functools import lru_cache
from importlib.resources import files

# In these scripts, a word may touch the next.
UNSPACED = r"\u3040-\u30ff\u4e00-\u9fff\uac00-\ud7af"
# Case is not folded here, because that would add a second to the import.
LETTER = rf"(?-i:[^\W\d_{UNSPACED}])"
_DATA = tomllib.loads(files(__package__).joinpath("words.toml").read_text("utf-8"))


def _any_of(lists: Iterable[str]) -> str:
    """A pattern for the entries of these lists, with the longest first."""
    entries: set[str] = set()
    for line in lists:
        entries.update(map(str.strip, line.split(",")))
    spaced = []
    unspaced = []
    for entry in sorted(entries, key=lambda entry: (-len(entry), entry)):
        pattern = re.escape(entry).replace(r"\*", f"{LETTER}*").replace(r"\#", r"-?\d+")
        if re.search(f"[{UNSPACED}]", entry):
            unspaced.append(pattern)
        else:
            spaced.append(pattern)
    return "|".join([rf"(?<!{LETTER})(?<!\\)(?:{'|'.join(spaced) or '(?!)'})(?!{LETTER})", *unspaced])


LABELS = _any_of(_DATA["labels"].values())
STATEMENTS = _any_of(_DATA["statements"].values())
_PHRASES = ",".join([*_DATA["labels"].values(), *_DATA["statements"].values()]).split(",")
# Every label and every statement starts with one of these letters.
INITIALS = re.escape("".join(sorted({phrase.strip()[0] for phrase in _PHRASES})))
SCALES = {int(power): _any_of([names]) for power, names in _DATA["scales"].items()}
_UNIT_LINES = [*_DATA["units"]["measures"], *_DATA["units"]["others"]]
_UNITS = {line.partition(",")[0]: _any_of([line]) for line in _UNIT_LINES}
_MEASURES = {line.partition(",")[0] for line in _DATA["units"]["measures"]}
_UNIT = re.compile(_any_of(_UNIT_LINES), re.IGNORECASE)
_FILLER = re.compile(_any_of([_DATA["units"]["filler"]]), re.IGNORECASE)
_CHANGING = re.compile(
    _any_of(line for name in ("negations", "bounds", "numbers") for line in _DATA[name].values())
    + r"|\w+n['’]t\b|\bn['’]\w|\{ ?[ei] ?\}",
    re.IGNORECASE,
)
_WORD = re.compile(rf"\\[A-Za-z]+|({LETTER}+|[{UNSPACED}]+)")


@lru_cache(maxsize=4096)
def changes_the_value(words: str) -> bool:
    """Whether the words hold a negation, a bound or a number. One inside a unit, as in 千米, does not count."""
    harmless = [found.span() for pattern in (_UNIT, _FILLER) for found in pattern.finditer(words)]
    numerals = ((i, i + 1) for i, mark in enumerate(words) if mark.isnumeric() and not mark.isascii())
    spans = [*numerals, *(found.span() for found in _CHANGING.finditer(words))]
    for start, end in spans:
        if not any(first <= start and end <= last for first, last in harmless):
            return True
    return False


def words_in(text: str) -> list[str]:
    """The text's words as they are written, without LaTeX's commands."""
    return [word for word in _WORD.findall(text) if word]


def content_words(text: str) -> list[str]:
    """The words that are neither a known unit nor filler."""
    return words_in(_FILLER.sub(" ", _UNIT.sub(" ", text)))


def measures_in(text: str) -> set[str]:
    """The names of the units that measure something. "mph" gives those of miles and of hours."""
    # The "in" of "in total" does not mean inches.
    text = re.sub(r"\\[A-Za-z]+|\bin (?!per\b)(?=[a-z]{2})", " ", text)
    names = {unit_name(found[0].lower()) for found in _UNIT.finditer(text)} & _MEASURES
    return {part for name in names for part in _DATA["units"]["compounds"].get(name, [name])}


@lru_cache(maxsize=4096)
def unit_name(word: str) -> str:
    """One name for all spellings of a unit. Any other word stays."""
    if not _UNIT.fullmatch(word):
        return word
    return next(name for name, pattern in _UNITS.items() if re.fullmatch(pattern, word, re.IGNORECASE))
