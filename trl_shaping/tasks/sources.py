"""Finding and reading the files behind a task."""

import json
from pathlib import Path
from typing import Any

import datasets
from datasets import Dataset

from .._names import InputError
from ..answers.golds import GOLD_COLUMNS, gold_as_text
from .rows import MissingSplitError, require_split

FILE_TYPES = (".jsonl", ".json", ".parquet")


def existing(path: str | Path) -> Path:
    path = Path(path).expanduser()
    if not path.exists():
        raise InputError(f"There is no file or folder '{path}'.")
    return path


def read_file(path: Path) -> Dataset:
    suffix = path.suffix.lower()
    if suffix not in FILE_TYPES:
        raise InputError(f"Cannot read '{path}': a data file must end in {', '.join(FILE_TYPES)}.")
    try:
        if suffix == ".parquet":
            return Dataset.from_parquet(str(path))
        return _from_records(_json_records(path))
    except (ValueError, TypeError, OSError, OverflowError, RecursionError) as error:
        raise InputError(f"Cannot read '{path}': {error}") from error


def read_hub(hub_id: str, split: str, config: str | None = None) -> Dataset:
    try:
        splits = datasets.load_dataset(hub_id, config)
    except Exception as error:  # the Hub's clients have no common class of error
        raise InputError(f"Cannot load the data set '{hub_id}': {error}") from error
    require_split(hub_id, split, splits)
    return splits[split]


def read_local_copy(path: Path, keyword: str, split: str, *, only_split: bool = False) -> Dataset:
    """A file as it is, or from a folder the files that are named for the split."""
    if path.is_file():
        return read_file(path)
    files = sorted(file for file in path.rglob("*") if file.suffix.lower() in FILE_TYPES)
    files = [file for file in files if keyword in file.name.lower()] or files
    if not only_split:
        files = [file for file in files if split in str(file.relative_to(path)).lower()]
    if not files:
        raise MissingSplitError(f"'{path}' holds no {', '.join(FILE_TYPES)} file for the split '{split}'.")
    if len(files) > 1:
        raise InputError(f"'{path}' holds several files that could be meant. Name one: {', '.join(map(str, files))}.")
    return read_file(files[0])


def _json_records(path: Path) -> list[Any]:
    """Not `datasets`' reader, which turns a gold such as "2020-01-01" into a timestamp."""
    text = path.read_text(encoding="utf-8-sig")
    if text.lstrip().startswith("["):
        return list(json.loads(text))
    records = []
    for number, line in enumerate(text.split("\n"), start=1):
        try:
            if line.strip():
                records.append(json.loads(line))
        except json.JSONDecodeError as error:
            raise ValueError(f"line {number} is not JSON ({error.msg}).") from error
    return records


def _from_records(records: list[Any]) -> Dataset:
    if not records:
        raise ValueError("it has no rows.")
    for number, record in enumerate(records, start=1):
        if not isinstance(record, dict):
            raise ValueError(f"row {number} is not a JSON object.")
    names = dict.fromkeys(name for record in records for name in record)
    columns = {name: [record.get(name) for record in records] for name in names}
    for number, prompt in enumerate(columns.get("prompt", []), start=1):
        if prompt is not None and isinstance(prompt, str) != isinstance(columns["prompt"][0], str):
            raise ValueError(f"row {number}: the prompts must be all strings or all lists of messages.")
    golds = {name: _of_one_type(columns[name]) for name in GOLD_COLUMNS if name in columns}
    return Dataset.from_dict(columns | golds, on_mixed_types="use_json")


def _of_one_type(golds: list[Any]) -> list[Any]:
    """Golds as text if Arrow could not hold them as they are: those of mixed types, and integers past 64 bits."""
    types = {type(gold) for gold in golds if gold is not None}
    if len(types) <= 1 and not any(isinstance(gold, int) and abs(gold) >= 2**63 for gold in golds):
        return golds
    return [None if gold is None else gold_as_text(gold) for gold in golds]
