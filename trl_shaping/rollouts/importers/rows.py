"""From the rows of one file to groups of rollouts, whatever the names and the shapes of its columns."""

import math
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import takewhile
from pathlib import Path
from typing import Any

from ..._utils.errors import InputError, printable
from ..._utils.names import as_list
from ...answers.transcript import prompt_as_text
from ...tasks.cells import COMMA_DECIMAL, with_decimal_point
from ...tasks.responses_api import REQUEST_COLUMN, request_as_chat
from ...tasks.sources import read_file
from ...tasks.table import Table
from ...tasks.texts import COMPLETION_COLUMNS, is_chat, text_column, texts_in
from ..log import REWARD_PREFIX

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
    "source": (),  # only if it is named, since a column of that name may hold each row's text
}
_NUMBERS = ("uncertainty", "logprob", "length", "step", "logged_advantage")


def read_groups(
    file: Path, columns: Mapping[str, Any], decimal: str | None
) -> tuple[list[list[dict[str, Any]]], dict[str, float]]:
    """The file's groups, and the weights of its rewards.

    A row holds one rollout, or in lists a group or a batch. A group has one step, and one label or else one prompt.
    """
    given = [
        name for names in columns.values() for name in ([*names] if isinstance(names, Mapping) else as_list(names))
    ]
    table = read_file(file, header_names=[*given, *(name for usual in USUAL_NAMES.values() for name in usual)])
    weights = _reward_weights(table, columns.get("reward"))
    groups = defaultdict(list)
    for key, rollout in _rollouts(table, columns, weights, decimal):
        groups[key].append(rollout)
    return list(groups.values()), weights


def _column(table: Table, role: str, given: str | None) -> str | None:
    if given is not None:
        return table.require(given)
    return next((found[0] for name in USUAL_NAMES[role] if (found := table.find(name))), None)


def _reward_weights(table: Table, given: Any) -> dict[str, float]:
    """TRL and ms-swift log each reward function in a column of its own, between the completion and the advantage."""
    if given is not None:
        weights = given if isinstance(given, Mapping) else dict.fromkeys(as_list(given), 1)
        return {table.require(name): _number("reward", weight) for name, weight in weights.items()}
    if total := _column(table, "reward", None):
        return {total: 1}
    after = table.names[table.names.index("completion") + 1 :] if "completion" in table.names else []
    logged = (
        takewhile(lambda name: name not in ("advantage", "advantages"), after) if table.find("step", "gen_step") else ()
    )
    named = [name for name in logged if name not in (*_NUMBERS, "entropy") and _holds_numbers(table, name)]
    if not named:
        raise InputError(
            f"'{table.source}' has no rewards. Name their column, as in '{{reward: ...}}': {', '.join(table.names)}."
        )
    warnings.warn(f"The reward is taken as the sum of the columns {printable(', '.join(named))}.", stacklevel=1)
    return dict.fromkeys(named, 1)


def _holds_numbers(table: Table, name: str) -> bool:
    return all(isinstance(value, int | float | None) for cell in table.column(name) for value in as_list(cell))


def _rollouts(
    table: Table, columns: Mapping[str, Any], weights: Mapping[str, float], decimal: str | None
) -> Iterator[tuple[Any, dict[str, Any]]]:
    names = {role: _column(table, role, columns.get(role)) for role in USUAL_NAMES if role != "reward"}
    names["logged_advantage"] = next(iter(table.find("advantage", "advantages")), None)
    rewards = {name: list(table.column(name)) for name in weights}
    cells = {role: list(table.column(name)) if name else [None] * len(table) for role, name in names.items()}
    completion = text_column(table, names["completion"], (), "'completion' in columns")
    for index, texts in enumerate(texts_in(table, completion, ())):
        try:
            if table.delimiter is None and cells["completion"][index] is None:  # only a grid cannot hold an empty text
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
            scores = [weights[name] * values[i] for name, values in by_function.items()]
            labels = {
                role: cell[i] if is_batch and _is_per_rollout(cell, len(texts)) else cell
                for role, cell in shared.items()
            }
            prompt, step = (
                prompt_as_text(request_as_chat(labels["prompt"])),
                0 if math.isnan(numbers["step"][i]) else int(numbers["step"][i]),
            )
            by_prompt = (index if is_whole or not prompt else None, " ".join(prompt.split()))
            group = by_prompt if labels["group"] is None else repr(labels["group"])
            reward = (
                math.nan if all(map(math.isnan, scores)) else sum(score for score in scores if not math.isnan(score))
            )
            gold = with_decimal_point(labels["gold"], decimal) if isinstance(labels["gold"], str) else labels["gold"]
            rollout = {"step": step, "prompt": prompt, "completion": text, "gold": gold, "reward": reward}
            rollout |= (
                {"source": None if labels["source"] is None else str(labels["source"])} if names["source"] else {}
            )
            rollout |= {REWARD_PREFIX + name: values[i] for name, values in by_function.items()}
            yield (step, group), rollout | {role: numbers[role][i] for role in _NUMBERS if role != "step"}


def _is_per_rollout(cell: Any, count: int) -> bool:
    return isinstance(cell, list) and len(cell) == count and not is_chat(cell)


def _numbers(role: str, cell: Any, count: int, decimal: str | None) -> list[float]:
    values = cell if isinstance(cell, list) else [cell] * (1 if role == "reward" else count)
    if len(values) != count or not count:
        raise InputError(f"there are {count} completion(s) and {len(values)} {role} value(s)")
    return [_number(role, with_decimal_point(value, decimal) if isinstance(value, str) else value) for value in values]


def _number(role: str, value: Any) -> float:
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
