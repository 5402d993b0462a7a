"""Which column is the question, which the answer, and so on."""

import re
import string
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from itertools import chain

from .._utils.errors import InputError, require_column, require_known
from .._utils.names import as_list
from .cells import unpacked
from .responses_api import REQUEST_COLUMN
from .table import Table, squashed

# The first tier that has a column decides. Columns of one tier that differ are too close to call.
_TIERS = {
    "prompt": [["prompt"]],
    "question": [["question", "problem"], ["question_text", "query"]],
    "context": [["context", "passage"], ["body", "story", "article", "paragraph"]],
    "options": [["options", "choices"]],
    "answer": [
        ["answer"],
        ["final_answer", "correct_answer", "correct_answers", "answers", "answer_key", "gold", "ground_truth"],
        ["solution"],
        ["expected_answer"],
    ],
    "reasoning": [["reasoning"]],
}
_VERL_GOLD = "reward_model.ground_truth"
_OPTION_COLUMN = re.compile(r"(option|choice|answer|opt|)([a-z])|(option|choice|answer|opt)(\d{1,2})")
_DISTRACTOR_COLUMN = re.compile(r"(?:(?:incorrect|wrong)(?:answer|option|choice)s?|distractors?)\d*")
_UNSAFE_GOLD_NAMES = ("label", "labels", "target", "correct", "key", "output", "answer_index")

HEADER_NAMES = ["messages", *(name for tiers in _TIERS.values() for tier in tiers for name in tier)]

ColumnMapping = Mapping[str, str | Sequence[str] | None]


@dataclass(frozen=True)
class Roles:
    prompt: str | None
    question: str | None
    context: str | None
    # The options are in one column of lists, or each has a column.
    options: Sequence[str]
    answer: str | None
    reasoning: str | None
    # These columns have the wrong options, in data whose answer is the correct option's text.
    distractors: Sequence[str] = ()

    @property
    def columns(self) -> list[str]:
        single = (self.prompt, self.question, self.context, self.answer, self.reasoning)
        return [*filter(None, single), *self.options, *self.distractors]


def mapped_names(mapping: ColumnMapping | None) -> list[str]:
    if not isinstance(mapping, Mapping | None):
        raise InputError(f"columns must be a mapping such as {{'question': 'Frage'}}, but got {mapping!r}.")
    mapped = []
    for role, names in (mapping or {}).items():
        require_known("role in columns", role, [field.name for field in fields(Roles)])
        takes_a_list = role in ("options", "distractors")
        if isinstance(names, str):
            mapped.append(names)
        elif takes_a_list and isinstance(names, list | tuple) and all(isinstance(name, str) for name in names):
            mapped += names
        elif names is not None:
            raise InputError(f"columns['{role}'] must name a column, but got {names!r}.")
    return mapped


def find_roles(table: Table, mapping: ColumnMapping | None = None) -> Roles:
    """A role in `mapping` is taken as given, and None there means that the data has none."""
    mapping = dict(mapping or {})
    if mapping.get("question"):
        mapping.setdefault("prompt", None)
    taken = set(map(table.require, mapped_names(mapping)))

    def column(role: str) -> str | None:
        if role in mapping:
            return table.require(str(mapping[role])) if mapping[role] else None
        if role == "answer" and not table.find("answer") and _has_verl_gold(table):
            return _VERL_GOLD
        for tier in _TIERS[role]:
            found = [name for name in table.find(*tier) if name not in taken]
            if found:
                return _only(table, role, found)
        return None

    prompt = column("prompt")
    question = None if prompt else column("question")
    if not (prompt or question) and "prompt" not in mapping:
        prompt = next(iter(table.find("messages") or table.find(REQUEST_COLUMN)), None)
    if not (prompt or question):
        require_column(
            ["prompt", "question"], [n for n in table.names if n not in ("prompt", "question")], f"'{table.origin}'"
        )
    given = mapping.get("options")
    if isinstance(given, list | tuple):
        options = list(map(table.require, given))
    elif listed := column("options"):
        options = [listed]
    elif "options" in mapping:
        options = []
    else:
        options = _option_columns(table, taken)
    answer = column("answer")
    distractors = distractor_columns(table, mapping) if answer and not options else []
    context = None if prompt else column("context")
    roles = Roles(prompt, question, context, options, answer, column("reasoning"), distractors)
    if question and not roles.answer and "answer" not in mapping and (unsafe := table.find(*_UNSAFE_GOLD_NAMES)):
        raise InputError(
            f"'{table.origin}' has no column 'answer'. If '{unsafe[0]}' holds the golds, pass "
            f"columns={{'answer': '{unsafe[0]}'}}, and otherwise columns={{'answer': None}}."
        )
    return roles


def has_questions(table: Table, mapping: ColumnMapping | None) -> bool:
    usual = [name for role in ("prompt", "question") for tier in _TIERS[role] for name in tier]
    return bool(
        table.find("messages", REQUEST_COLUMN, *usual)
        or any((mapping or {}).get(role) for role in ("prompt", "question"))
    )


def distractor_columns(table: Table, mapping: ColumnMapping) -> list[str]:
    """The columns of wrong answers, if there are several or if one holds lists.

    A single wrong answer beside a right one is preference data, and no quiz.
    """
    if "distractors" in mapping or "options" in mapping:
        return [table.require(name) for name in as_list(mapping.get("distractors") or ())]
    found = [name for name in table.names if _DISTRACTOR_COLUMN.fullmatch(squashed(name))]
    return found if len(found) != 1 or isinstance(unpacked(next(table.column(found[0]))), list) else []


def _has_verl_gold(table: Table) -> bool:
    return "reward_model" in table.names and next(table.column(_VERL_GOLD)) is not None


def _only(table: Table, role: str, names: list[str]) -> str:
    """The first of these columns, if they all hold the same values."""
    for other in names[1:]:
        if any(one != two for one, two in zip(table.column(names[0]), table.column(other), strict=True)):
            raise InputError(
                f"In '{table.origin}', either '{names[0]}' or '{other}' could be the {role}. "
                f"Choose, as in columns={{'{role}': '{other}'}}."
            )
    return names[0]


def _option_columns(table: Table, taken: set[str]) -> list[str]:
    """A run such as A, B, C or option_1, option_2, in the order of its labels."""
    runs: dict[tuple[str, bool], dict[int, str]] = {}
    for name in table.names:
        if name not in taken and squashed(name) != "answers" and (match := _OPTION_COLUMN.fullmatch(squashed(name))):
            position = string.ascii_lowercase.index(match[2]) + 1 if match[2] else int(match[4])
            runs.setdefault((match[1] or match[3] or "", bool(match[2])), {})[position] = name
    found = []
    has_gap = False
    for run in runs.values():
        if len(run) > 1 and min(run) <= 1:
            found.append([run[position] for position in sorted(run)])
            has_gap = has_gap or max(run) - min(run) != len(run) - 1
    if len(found) > 1 or has_gap:
        raise InputError(
            f"In '{table.origin}', the option columns are unclear: {', '.join(chain(*found))}. "
            "List them in order, as in columns={'options': ['A', 'B']}, or pass columns={'options': None}."
        )
    return found[0] if found else []
