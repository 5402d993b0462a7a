"""From a task's name, a Hub id or a file to a data set."""

from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

from datasets import Dataset, concatenate_datasets

from .._utils.errors import InputError, require_known, suggest
from .._utils.names import named_parameters
from .catalogue import TASKS
from .files import existing, is_file_name, read_file, read_hub
from .layouts import Layout, user_rows
from .prompts import PromptStyle
from .roles import mapped_names
from .rows import require_split

_STYLE = [field.name for field in fields(PromptStyle)]
_LAYOUT = [field.name for field in fields(Layout)]
_OF_KNOWN_TASKS = ["seed", "split_by"]
OPTIONS = (*_STYLE, *_LAYOUT, *_OF_KNOWN_TASKS, "config")


def load_task(task: str | Path, split: str | None = None, path: str | Path | None = None, **options: object) -> Dataset:
    """Load a data set with the columns `prompt` and `answer`, and `reasoning` where the task has traces.

    Args:
        task: A known name, a Hub id, a folder from `save_to_disk`, or a CSV, TSV, JSON, JSON Lines, Parquet, Arrow or
            .xlsx file. All but known tasks keep their other columns.
        split: "train" by default, or "test" for a task that has no other. A single file is read whole.
        path: A local copy of a known task, as a file or a folder.
        **options: Those below.

    Keyword Args:
        chat (bool): Whether prompts are messages, or strings for a base model. Ours are messages by default.
        template (str): The prompt's text, with {question} and optionally {options}.
        system_prompt (str): A text to put first.
        columns (dict): For your own data, a mapping from "prompt", "question", "context", "options", "distractors",
            "answer" or "reasoning" to your column.
        answer_format (str): For your own data: "letters", "text", "index0", "index1", or "raw" to leave the golds as
            they are.
        decimal (str): For your own data: "," or ".", the decimal mark in the golds.
        encoding (str): The encoding of your own text file.
        config (str): The config name of a Hub data set.
        split_by (str): For `mctaco`: "item" gives the EARS paper's random split.
        seed (int): For `mctaco`, `mmlu_multi` and the generated tasks, the seed of the rows.

    Examples:
        >>> load_task("quiz.csv", columns={"question": "Frage", "answer": "Lösung"})
    """
    task = str(task)
    if task in TASKS:
        return _load_known(task, split, None if path is None else existing(path), options)
    if path is not None:
        raise InputError(f"Only a known task takes a path, and '{task}' is not one. {suggest(task, TASKS)}")
    return _load_user_data(task, split or "train", options)


def _load_known(name: str, split: str | None, path: Path | None, options: dict[str, Any]) -> Dataset:
    task = TASKS[name]
    accepted = [option for option in _OF_KNOWN_TASKS if option in named_parameters(task.read)]
    for option in options:
        require_known(f"{name} option", option, [*_STYLE, *accepted])
    style = PromptStyle(**_among(options, _STYLE))
    split = split or next(iter(task.sizes))
    require_split(name, split, task.sizes)
    items = task.items(name, split, path, **_among(options, accepted))
    if not items:
        raise InputError(f"The {split} split of {name} has no rows in '{path}'.")
    columns: dict[str, list[Any]] = {
        "prompt": [style.ask(item.question, item.options, task.has_one_answer) for item in items],
        "answer": [item.answer for item in items],
    }
    if any(item.reasoning is not None for item in items):
        columns["reasoning"] = [item.reasoning for item in items]
    return Dataset.from_dict(columns)


def _load_user_data(name: str, split: str, options: dict[str, Any]) -> Dataset:
    is_file = is_file_name(name)
    if not (is_file or "/" in name or Path(name).is_dir()):
        raise InputError(f"Unknown task '{name}', and there is no such file. {suggest(name, TASKS)}")
    for option in options:
        require_known(f"'{name}' option", option, [*_STYLE, *_LAYOUT, *(() if is_file else ("config",))])
    style = PromptStyle(**_among(options, _STYLE))
    layout = Layout(**_among(options, _LAYOUT))
    reading: dict[str, Any] = {"encoding": layout.encoding, "header_names": mapped_names(layout.columns)}
    if is_file:
        tables = [read_file(existing(name), **reading)]
    else:
        tables = read_hub(name, split, options.get("config"), **reading)
    try:
        return concatenate_datasets([user_rows(table, layout, style) for table in tables])
    except InputError:
        raise
    except ValueError as error:
        raise InputError(f"The files of '{name}' do not fit together: {error}") from error


def _among(options: dict[str, Any], names: Sequence[str]) -> dict[str, Any]:
    return {name: options[name] for name in names if name in options}
