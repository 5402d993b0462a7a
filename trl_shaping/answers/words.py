"""The words of words.toml, as patterns."""

import re
import tomllib
from collections.abc import Iterable
from functools import lru_cache
from importlib.resources import files

UNSPACED = r"\u3040-\u30ff\u4e00-\u9fff\uac00-\ud7af"  # scripts in which a word may touch the next
LETTER = rf"(?-i:[^\W\d_{UNSPACED}])"  # folding the case of these ranges would add a second to the import
_DATA = tomllib.loads(files(__package__).joinpath("words.toml").read_text("utf-8"))


def _any_of(lists: Iterable[str]) -> str:
    """A pattern for the entries of these lists, with the longest first."""
    spaced = list[str]()
    unspaced = list[str]()
    for entry in sorted({entry.strip() for line in lists for entry in line.split(",")}, key=lambda e: (-len(e), e)):
        pattern = re.escape(entry).replace(r"\*", f"{LETTER}*").replace(r"\#", r"-?\d+")
        (unspaced if re.search(f"[{UNSPACED}]", entry) else spaced).append(pattern)
    return "|".join([rf"(?<!{LETTER})(?<!\\)(?:{'|'.join(spaced) or '(?!)'})(?!{LETTER})", *unspaced])


LABELS, STATEMENTS = (_any_of(_DATA[name].values()) for name in ("labels", "statements"))
_PHRASES = ",".join([*_DATA["labels"].values(), *_DATA["statements"].values()]).split(",")
INITIALS = re.escape("".join(sorted({phrase.strip()[0] for phrase in _PHRASES})))  # of labels and statements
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
    """Whether they hold a negation, a bound or a number. One inside a unit, as in 千米, does not count."""
    harmless = [found.span() for pattern in (_UNIT, _FILLER) for found in pattern.finditer(words)]
    numerals = ((i, i + 1) for i, mark in enumerate(words) if mark.isnumeric() and not mark.isascii())
    spans = [*numerals, *(found.span() for found in _CHANGING.finditer(words))]
    return any(not any(first <= start and end <= last for first, last in harmless) for start, end in spans)


def words_in(text: str) -> list[str]:
    """As they are written, and without LaTeX's commands."""
    return [word for word in _WORD.findall(text) if word]


def content_words(text: str) -> list[str]:
    """Those that are not a known unit or filler."""
    return words_in(_FILLER.sub(" ", _UNIT.sub(" ", text)))


def measures_in(text: str) -> set[str]:
    """The names of the units that measure something. "mph" gives those of miles and of hours."""
    text = re.sub(r"\\[A-Za-z]+|\bin (?!per\b)(?=[a-z]{2})", " ", text)  # "in total" is not inches
    names = {unit_name(found[0].lower()) for found in _UNIT.finditer(text)} & _MEASURES
    return {part for name in names for part in _DATA["units"]["compounds"].get(name, [name])}


@lru_cache(maxsize=4096)
def unit_name(word: str) -> str:
    """One name for all spellings of a unit. Any other word stays."""
    if not _UNIT.fullmatch(word):
        return word
    return next(name for name, pattern in _UNITS.items() if re.fullmatch(pattern, word, re.IGNORECASE))
