"""A column of golds as bare strings. The whole column is read one way, and refused if two ways fit and disagree."""

import re
import string
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from .._utils.errors import InputError
from ..answers.choices import TEN_OPTIONS, read_bare_list
from ..answers.math.extraction import gold_math_answer, json_list
from .cells import COMMA_DECIMAL, Options, is_blank, text_of, unpacked, with_decimal_point
from .table import NumberCell, Table

ANSWER_FORMATS = ("letters", "text", "index0", "index1", "raw")

_WORKED = re.compile(r"\\boxed|####|<answer>")


def choice_golds(table: Table, column: str, options: Sequence[Options], answer_format: str | None) -> list[str]:
    golds = list(table.read(_required, column))
    readings = {
        name: [read(gold, row) for gold, row in zip(golds, options, strict=True)]
        for name, read in _READINGS.items()
        if answer_format in (None, name)
    }
    if answer_format is None and all(row.labels for row in options) and all(readings["letters"]):
        readings = {"letters": readings["letters"]}
    best = max(readings, key=lambda name: sum(map(bool, readings[name])))
    for index, chosen in enumerate(readings[best]):
        if not chosen:
            raise table.error(
                index,
                f"the answer {golds[index]!r:.80} is not among the row's {len(options[index].texts)} options, "
                f"when the answers are read as '{best}'. If those are no options, pass columns={{'options': None}}",
            )
    for name, other in readings.items():
        if all(other) and other != readings[best]:
            index = next(i for i, chosen in enumerate(other) if chosen != readings[best][i])
            raise table.error(
                index,
                f"the answer {golds[index]!r:.80} could be {_spelt(readings[best][index])} or {_spelt(other[index])}. "
                f"Pass answer_format='{best}' or '{name}'",
            )
    return [_spelt(chosen) for chosen in readings[best]]


def open_golds(table: Table, column: str, answer_format: str | None, decimal: str | None) -> list[str]:
    """The golds of rows with no options. If every gold is a set of the letters A to J, all are spelt alike."""
    golds = list(table.read(_required, column))
    if answer_format in (None, "letters"):
        ten = Options(list(TEN_OPTIONS))
        # Most columns are no option sets, which the first gold shows.
        may_be_sets = answer_format or _by_letter(golds[0], ten)
        sets = [_by_letter(gold, ten) for gold in golds] if may_be_sets else [set()]
        if all(sets):
            return list(map(_spelt, sets))
        if answer_format:
            raise table.error(sets.index(set()), "the answer is not a set of the letters A to J")
    elif answer_format != "text":
        raise InputError(f"answer_format='{answer_format}' needs options, but '{table.origin}' has none.")
    return list(table.read(lambda gold: _open_gold(gold, table.delimiter, decimal), column))


def bare_gold(gold: object) -> str:
    """The gold as a bare text, from a number, a text, a list of parts, a worked solution or verl's mapping."""
    if isinstance(gold, Mapping) and "ground_truth" in gold:
        return bare_gold(gold["ground_truth"])
    if isinstance(gold, Mapping):
        raise InputError(
            "the answer is a mapping. Name a field, as in columns={'answer': 'gold.value'}, or pass answer_format='raw'"
        )
    if isinstance(gold := json_list(gold), list) and gold:
        is_nested = all(isinstance(part, list) for part in gold)
        return gold_math_answer(gold) if is_nested else ", ".join(map(bare_gold, gold))
    text = text_of(gold, "answer")
    return gold_math_answer(text) if _WORKED.search(text) else text


def _required(gold: object) -> Any:
    if is_blank(gold):
        raise InputError("the answer is empty. If rows may lack one, pass answer_format='raw'")
    for part in gold if isinstance(gold, list) else [gold]:
        if isinstance(part, float):
            # This call refuses an infinite number.
            text_of(part, "answer")
    return text_of(gold, "answer") if isinstance(gold, str) else gold


def _open_gold(cell: object, delimiter: str | None, decimal: str | None) -> str:
    gold = bare_gold(cell)
    # Where the comma is the decimal mark, spreadsheets part their cells with semicolons or tabs.
    if decimal is None and delimiter in (";", "\t", "") and COMMA_DECIMAL.fullmatch(gold):
        raise InputError(
            f"the answer '{gold}' may have a decimal comma. Pass decimal=',' if so, and decimal='.' if not"
        )
    is_number = isinstance(cell.get("ground_truth") if isinstance(cell, Mapping) else cell, float | NumberCell)
    return gold if is_number else with_decimal_point(gold, decimal)


def _parts(gold: object) -> list[str]:
    gold = unpacked(gold)
    parts = gold if isinstance(gold, list) else [gold]
    if any(is_blank(part) or isinstance(part, list | Mapping) for part in parts):
        return []
    return [text_of(part, "answer") for part in parts]


def _by_letter(gold: object, options: Options) -> set[int]:
    text = ", ".join(_parts(gold))
    letters = string.ascii_uppercase[: len(options.texts)]
    if options.labels and [label.upper() for label in options.labels] != list(letters):
        return _positions(re.split(r"[\s,;]+", text), options.labels)
    # A gold such as "-a" or "$b$" is maths, and names no option.
    if not re.fullmatch(r"""[A-Za-z\s,;.:/&|()\[\]{}"']+""", text):
        return set()
    is_run = text.isalpha() and len(set(text.upper())) == len(text)
    return _positions(read_bare_list(text.upper() if is_run else text, letters) or (), letters)


def _by_text(gold: object, options: Options) -> set[int]:
    whole = [] if isinstance(gold, list | Mapping) else [text_of(gold, "answer")]
    for texts in (options.texts, options.as_written or ()):
        for wanted in (whole, _parts(gold)):
            positions = _positions(wanted, texts)
            if positions:
                return positions
    return set()


def _by_index(first: int) -> Callable[[Any, Options], set[int]]:
    def read(gold: object, options: Options) -> set[int]:
        numbers = [number.removesuffix(".0") for number in re.split(r"[\s,;]+", ",".join(_parts(gold)))]
        return _positions(numbers, [str(first + i) for i in range(len(options.texts))])

    return read


def _positions(wanted: Iterable[str], among: Sequence[str]) -> set[int]:
    """Where the wanted texts stand among the others. The set is empty unless every one is found."""
    found = [{i for i, candidate in enumerate(among) if candidate == part} for part in wanted]
    return set().union(*found) if all(found) else set()


def _spelt(positions: set[int]) -> str:
    return ", ".join(string.ascii_uppercase[position] for position in sorted(positions))


_READINGS = {"letters": _by_letter, "text": _by_text, "index0": _by_index(0), "index1": _by_index(1)}
