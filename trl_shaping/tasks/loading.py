"""From a task's name, a Hub id or a file to a data set."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from datasets import Dataset

from .._names import InputError, named_parameters, require_known, suggest
from .layouts import with_prompts
from .maths import load_dapo_math, load_gsm8k
from .mctaco import load_mctaco
from .number_sets import load_number_sets
from .rows import Item
from .sources import FILE_TYPES, existing, read_file, read_hub

TASKS: dict[str, Callable[..., list[Item]]] = {
    "dapo_math": load_dapo_math,
    "gsm8k": load_gsm8k,
    "mctaco": load_mctaco,
    "number_sets": load_number_sets,
}


def load_task(task: str | Path, split: str | None = None, path: str | Path | None = None, **options: Any) -> Dataset:
    """A data set with the columns `prompt` and `answer`, and `reasoning` where the task has traces.

    Args:
        task: A known name, a Hub id, or a JSON, JSON Lines or Parquet file. The last two keep their columns, and
            need a `prompt`, or a `question` with or without `options`.
        split: "train" by default. A single file is read whole, whatever the split.
        path: A local copy of a known task, as a file or a folder.
        options: For a known task, `chat=False` gives string prompts in place of chat messages. `mctaco` also takes
            `split_by` and `seed`, and `number_sets` takes `seed`. A Hub id takes `config`.
    """
    task, split = str(task), split or "train"
    if task not in TASKS:
        if path is not None:
            raise InputError(f"Only a known task takes a path, and '{task}' is not one. {suggest(task, TASKS)}")
        return _load_own(task, split, options)
    for option in options:
        require_known(f"{task} option", option, {"chat", *named_parameters(TASKS[task])} - {"split", "path"})
    chat = options.pop("chat", True)
    items = TASKS[task](split, None if path is None else existing(path), **options)
    if not items:
        raise InputError(f"The {split} split of {task} has no rows in '{path}'.")
    columns: dict[str, list[Any]] = {
        "prompt": [[{"role": "user", "content": item.prompt}] if chat else f"{item.prompt}\n" for item in items],
        "answer": [item.answer for item in items],
    }
    if any(item.reasoning is not None for item in items):
        columns["reasoning"] = [item.reasoning for item in items]
    return Dataset.from_dict(columns)


def _load_own(source: str, split: str, options: dict[str, Any]) -> Dataset:
    is_file = Path(source).is_file() or source.lower().endswith((*FILE_TYPES, ".csv", ".tsv"))
    if not (is_file or "/" in source or Path(source).is_dir()):
        raise InputError(f"Unknown task '{source}', and there is no such file. {suggest(source, TASKS)}")
    for option in options:
        require_known(f"'{source}' option", option, () if is_file else ("config",))
    data = read_file(existing(source)) if is_file else read_hub(source, split, **options)
    return with_prompts(data, source)
