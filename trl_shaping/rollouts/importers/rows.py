"""From the rows of one file to groups of rollouts, whatever the names and the shapes of its columns."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from itertools import takewhile
from pathlib import Path
from typing import Any, NamedTuple

from ..._utils.errors import InputError
from ..._utils.names import as_list
from ...answers.transcript import prompt_as_text
from ...runs.history import COMPOSED_REWARD
from ...tasks.cells import COMMA_DECIMAL, with_decimal_point
from ...tasks.responses_api import REQUEST_COLUMN, request_as_chat
from ...tasks.table import Table
from ...tasks.texts import COMPLETION_COLUMNS, is_chat, text_column, texts_in
from ..log import REWARD_PREFIX
from .trl_files import is_trl_table, read_parquet

USUAL_NAMES = {
    "completion": (*COMPLETION_COLUMNS, "output"),
    "reward": ("reward", "rewards", "score", "scores"),
    "prompt": ("prompt", "question", "problem", "query", "input", "messages", REQUEST_COLUMN),
    "gold": ("gold", "answer", "ground_truth", "gt", "gts", "solution", "expected_answer"),
    "group": ("group", "group_id", "prompt_id", "uid", "_ng_task_index"),
    "step": ("step", "gen_step"),
    "uncertainty": ("uncertainty",),
    "logprob": ("logprob", "mean_logprob"),
    "length": ("length",),
    # It is read only if the user names it, since a column called "source" may hold each row's text.
    "source": (),
}
_NUMBERS = ("uncertainty", "logprob", "length", "step", "logged_advantage")

# A group holds each rollout's values, by the columns of our log.
Group = list[dict[str, Any]]


class FileGroups(NamedTuple):
    """`weights` is None unless the user gave them, or the file has a column for the total reward."""

    groups: list[Group]
    reward_names: list[str]
    weights: dict[str, float] | None


def read_groups(
    file: Path, columns: Mapping[str, object], decimal: str | None, logged_rewards: Collection[str]
) -> FileGroups:
    """A row holds one rollout, or in lists a group or a batch. A group has one step, and one label or else one prompt.

    Args:
        logged_rewards: The rewards that the run's metrics name, if it has any.
    """
    table = _read_table(file, columns)
    weights = _given_weights(table, columns.get("reward"))
    names = list(weights or _reward_columns(table, logged_rewards))
    groups = defaultdict(list)
    for key, rollout in _rollouts(table, columns, names, decimal):
        groups[key].append(rollout)
    return FileGroups(list(groups.values()), names, weights)


def _read_table(file: Path, columns: Mapping[str, object]) -> Table:
    if file.suffix.lower() == ".parquet":
        return read_parquet(file)
    # This imports `datasets`, which is slow, so it waits until it is needed.
    from ...tasks.files import read_file

    header_names = [name for usual in USUAL_NAMES.values() for name in usual]
    for names in columns.values():
        header_names += list(names) if isinstance(names, Mapping) else as_list(names)
    return read_file(file, header_names=header_names)


def _column(table: Table, role: str, given: str | None, taken: Collection[str] = ()) -> str | None:
    if given is not None:
        return table.require(given)
    for name in USUAL_NAMES[role]:
        for found in table.find(name):
            if found not in taken:
                return found
    return None


def _given_weights(table: Table, given: object) -> dict[str, float] | None:
    if given is not None:
        weights = given if isinstance(given, Mapping) else dict.fromkeys(as_list(given), 1)
        return {table.require(name): _number("reward", weight) for name, weight in weights.items()}
    total = _column(table, "reward", None)
    # TRL logs no total, so there such a name is that of one reward or of a column of log_extra.
    return {total: 1.0} if total and not is_trl_table(table.names) else None


def _reward_columns(table: Table, logged_rewards: Collection[str]) -> list[str]:
    """TRL and ms-swift log each reward function in a column of its own, between the completion and the advantage."""
    names = []
    if "completion" in table.names and table.find("step", "gen_step"):
        after = table.names[table.names.index("completion") + 1 :]
        names = list(takewhile(lambda name: name not in ("advantage", "advantages"), after))
    logged = [name for name in names if name in logged_rewards]
    if logged:
        return logged
    if is_trl_table(table.names):
        # TRL's rewards are always floats, and come before the columns of `log_extra`.
        names = list(takewhile(lambda name: all(type(value) is float for value in table.column(name)), names))
        # The columns after a composed reward are its parts, which must not count twice.
        if names[:1] == [COMPOSED_REWARD]:
            names = [COMPOSED_REWARD]
    else:
        names = [name for name in names if name not in (*_NUMBERS, "entropy") and _holds_numbers(table, name)]
    if not names:
        raise InputError(
            f"'{table.origin}' has no rewards. Name their column, as in '{{reward: ...}}': {', '.join(table.names)}."
        )
    return names


def _holds_numbers(table: Table, name: str) -> bool:
    return all(isinstance(value, int | float | None) for cell in table.column(name) for value in as_list(cell))


def _rollouts(
    table: Table, columns: Mapping[str, Any], reward_names: list[str], decimal: str | None
) -> Iterator[tuple[Any, dict[str, Any]]]:
    names = {role: _column(table, role, columns.get(role), reward_names) for role in USUAL_NAMES if role != "reward"}
    names["logged_advantage"] = next(iter(table.find("advantage", "advantages")), None)
    rewards = {name: list(table.column(name)) for name in reward_names}
    cells = {role: list(table.column(name)) if name else [None] * len(table) for role, name in names.items()}
    completion = text_column(table, names["completion"], (), "'completion' in columns")
    for index, texts in enumerate(texts_in(table, completion, ())):
        try:
            # In a CSV file or a workbook an empty text reads as None. In other files None is a mistake.
            if table.delimiter is None and cells["completion"][index] is None:
                raise InputError(f"it has no '{completion}'. For an empty completion, write an empty text")
            numbers = {role: _numbers(role, cells[role][index], len(texts), decimal) for role in _NUMBERS}
            by_function = {
                name: _numbers("reward", column[index], len(texts), decimal) for name, column in rewards.items()
            }
        except InputError as error:
            raise table.error(index, str(error)) from None
        shared: dict[str, Any] = {role: cells[role][index] for role in ("prompt", "gold", "group", "source")}
        is_batch = _is_per_rollout(shared["prompt"], len(texts)) or _is_per_rollout(shared["group"], len(texts))
        is_whole = isinstance(next(iter(rewards.values()))[index], list)
        for i, (text, _) in enumerate(texts):
            labels = dict(shared)
            for role, cell in shared.items():
                if is_batch and _is_per_rollout(cell, len(texts)):
                    labels[role] = cell[i]
            prompt = prompt_as_text(request_as_chat(labels["prompt"]))
            step = 0 if math.isnan(numbers["step"][i]) else int(numbers["step"][i])
            by_prompt = (index if is_whole or not prompt else None, " ".join(prompt.split()))
            group = by_prompt if labels["group"] is None else repr(labels["group"])
            gold = with_decimal_point(labels["gold"], decimal) if isinstance(labels["gold"], str) else labels["gold"]
            rollout = {"step": step, "prompt": prompt, "completion": text, "gold": gold}
            if names["source"]:
                rollout["source"] = None if labels["source"] is None else str(labels["source"])
            for name, values in by_function.items():
                rollout[REWARD_PREFIX + name] = values[i]
            for role in _NUMBERS:
                if role != "step":
                    rollout[role] = numbers[role][i]
            yield (step, group), rollout


def _is_per_rollout(cell: object, count: int) -> bool:
    return isinstance(cell, list) and len(cell) == count and not is_chat(cell)


def _numbers(role: str, cell: object, count: int, decimal: str | None) -> list[float]:
    # One number may stand for a whole group, except that each rollout needs its own reward.
    values = cell if isinstance(cell, list) else [cell] * (1 if role == "reward" else count)
    if len(values) != count or not count:
        raise InputError(f"there are {count} completion(s) and {len(values)} {role} value(s)")
    return [_number(role, with_decimal_point(value, decimal) if isinstance(value, str) else value) for value in values]


def _number(role: str, value: object) -> float:
    text = str(value).strip().lower()
    if value is None or not text:
        return math.nan
    try:
        number = float({"true": 1, "false": 0}.get(text, text))
    except ValueError:
        number = math.inf
    if math.isinf(number) or (role not in ("reward", "logprob", "logged_advantage") and number < 0):
        hint = ". If it has a decimal comma, pass decimal=','" if COMMA_DECIMAL.fullmatch(text) else ""
        raise InputError(f"the {role} must be a finite number, but is {value!r:.60}{hint}")
    return number
