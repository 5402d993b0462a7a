"""Rollouts from another trainer's log, or from any file of grouped completions and rewards."""

import logging
import math
import shutil
import tempfile
import warnings
import weakref
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from itertools import takewhile
from pathlib import Path
from typing import Any

import numpy as np
from tqdm.auto import tqdm

from .._utils.errors import InputError, printable, require_known
from .._utils.names import as_list
from ..answers.golds import gold_as_text
from ..answers.identity import AnswerReader, MathAnswer, answer_as_text
from ..answers.transcript import prompt_as_text
from ..rollouts.log import REWARD_PREFIX, batch_files, text_array, write_batch
from ..tasks.cells import COMMA_DECIMAL, with_decimal_point
from ..tasks.responses_api import REQUEST_COLUMN, request_as_chat
from ..tasks.sources import read_file
from ..tasks.table import Table
from ..tasks.texts import COMPLETION_COLUMNS, is_chat, text_column, texts_in
from .runs import Run

logger = logging.getLogger(__name__)

_USUAL_NAMES = {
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


def logged_files(path: Path) -> list[Path]:
    """A file as it is. Of a folder, TRL's `completions`, ms-swift's `completions.jsonl` or verl's `<step>.jsonl`."""
    if not path.is_dir():
        return [path] if path.is_file() else []
    patterns = ("completions/completions_*.parquet", "completions_*.parquet", "completions.jsonl", "[0-9]*.jsonl")
    found = next(filter(None, (list(path.glob(pattern)) for pattern in patterns)), [])
    return sorted(found, key=lambda file: (len(file.name), file.name))


def read_grouped_files(path: Path, columns: Mapping[str, Any], read_answer: AnswerReader, decimal: str | None) -> Run:
    """Turns the files, one at a time, into a rollout log in a temporary folder that lasts as long as the result."""
    for role in columns:
        require_known("column role", role, _USUAL_NAMES)
    require_known("decimal mark", decimal or ".", (".", ","))
    folder, sizes, lone, agrees = Path(tempfile.mkdtemp()), Counter[int](), "", True
    try:
        for file in tqdm(logged_files(path), f"Reading {path.name}", unit="file", delay=1):
            groups, weights = _groups(file, columns, decimal)
            agrees = agrees and _advantages_agree(groups)
            lone = lone or next((group[0]["prompt"] for group in groups if len(group) == 1), "")
            _write_batches(folder, groups, weights, sizes.total(), read_answer)
            sizes.update(map(len, groups))
        if max(sizes, default=1) == 1:
            raise InputError(
                f"Every group of '{path}' has one rollout. Give lists of completions, or a 'group' column."
            )
    except BaseException:
        shutil.rmtree(folder)
        raise
    if not agrees:
        logger.warning(
            "The advantages in '%s' are not GRPO's for the rewards that were read. Unless the run shaped them, "
            "give its reward columns with their weights, as in '{reward: {accuracy: 1, format: 0.5}}'.",
            path,
        )
    if sizes[1]:
        logger.warning("%d group(s) of '%s' have one rollout, such as that of %.60r.", sizes[1], path, lone)
    files = batch_files(folder)
    run = Run(path, files.values(), _output_dir(logged_files(path)[0]), {"total_steps": max(files)[0] + 1})
    weakref.finalize(run, shutil.rmtree, folder, ignore_errors=True)
    return run


def _output_dir(file: Path) -> Path | None:
    """Of the TRL or ms-swift run that wrote the file."""
    folder = file.absolute().parent
    return (folder.parent if folder.name == "completions" else folder) if file.name.startswith("completions") else None


def _groups(
    file: Path, columns: Mapping[str, Any], decimal: str | None
) -> tuple[list[list[dict[str, Any]]], dict[str, float]]:
    """The file's groups, and the weights of its rewards.

    A row holds one rollout, or in lists a group or a batch. A group has one step, and one label or else one prompt.
    """
    given = [
        name for names in columns.values() for name in ([*names] if isinstance(names, Mapping) else as_list(names))
    ]
    table = read_file(file, header_names=[*given, *(name for usual in _USUAL_NAMES.values() for name in usual)])
    weights = _reward_weights(table, columns.get("reward"))
    groups = defaultdict(list)
    for key, rollout in _rollouts(table, columns, weights, decimal):
        groups[key].append(rollout)
    return list(groups.values()), weights


def _write_batches(
    folder: Path,
    groups: list[list[dict[str, Any]]],
    weights: Mapping[str, float],
    first: int,
    read_answer: AnswerReader,
) -> None:
    """A batch for each step and size of group. The groups are numbered from `first`."""
    by_batch: dict[tuple[int, int], list[dict[str, Any]]] = defaultdict(list)
    for number, group in enumerate(groups, start=first):
        by_batch[group[0]["step"], len(group)] += [rollout | {"group": number} for rollout in group]
    unused = ["logged_advantage"] * all(math.isnan(row["logged_advantage"]) for group in groups for row in group)
    for number, ((step, size), rollouts) in enumerate(sorted(by_batch.items()), start=first):
        values = {name: [row[name] for row in rollouts] for name in rollouts[0] if name not in unused}
        answers = [read_answer(row["completion"], row["gold"], row["prompt"]).answer for row in rollouts]
        values["answer"] = list(map(answer_as_text, answers))
        values["gold"] = [None if gold is None else gold_as_text(gold) for gold in values["gold"]]
        texts = {name: text_array(values[name]) for name in ("prompt", "completion", "gold", "answer")}
        notes = {"group_size": size, "weights": weights, "scale_rewards": "group", "methods": None, "metrics": {}}
        notes["answers_are_maths"] = any(isinstance(answer, MathAnswer) for answer in answers)
        write_batch(folder, step, number, values | texts, notes)


def _column(table: Table, role: str, given: str | None) -> str | None:
    if given is not None:
        return table.require(given)
    return next((found[0] for name in _USUAL_NAMES[role] if (found := table.find(name))), None)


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
    names = {role: _column(table, role, columns.get(role)) for role in _USUAL_NAMES if role != "reward"}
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


def _advantages_agree(groups: Iterable[list[dict[str, Any]]]) -> bool:
    """In GRPO a group's advantages are its centred rewards times one factor, so a log can check its own rewards."""
    for group in groups:
        pairs = np.array([(rollout["reward"], rollout["logged_advantage"]) for rollout in group])
        rewards, advantages = pairs[~np.isnan(pairs).any(1)].T
        if len(rewards) > 1 and np.ptp(advantages) + np.ptp(rewards) > 1e-2:
            centred = [values - values.mean() for values in (rewards, advantages)]
            expected, logged = (values / max(np.abs(values).max(), 1e-9) for values in centred)
            if not np.allclose(expected, logged, atol=1e-2):
                return False
    return True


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
