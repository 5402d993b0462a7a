"""Data as `trl grpo` loads it: a mixture in TRL's form, or a stream. The rows are taken as they are."""

from collections.abc import Mapping, Sequence
from dataclasses import fields
from typing import TypeAlias

import datasets
from datasets import Dataset, IterableDataset

from .._utils.errors import InputError, require_column, require_known
from .._utils.yaml_text import inline_yaml
from .catalogue import TASKS
from .files import is_file_name

Rows: TypeAlias = Dataset | IterableDataset
_ONLY_TRLS = ("data_dir", "data_files", "fraction")


def is_in_trls_form(entries: Sequence[object]) -> bool:
    """Whether the entries are a mixture in TRL's form.

    There `path` names the data set and `name` its config. In our form, only a known task has a `path`.
    """
    mappings = [entry for entry in map(inline_yaml, entries) if isinstance(entry, Mapping) and "path" in entry]
    return any(entry.get("name") not in TASKS or entry.keys() & set(_ONLY_TRLS) for entry in mappings)


def load_trl_mixture(entries: Sequence[object], is_streamed: bool) -> Rows:
    from trl import DatasetMixtureConfig, get_dataset
    from trl.scripts.utils import DatasetConfig

    mappings = list(map(inline_yaml, entries))
    for entry in mappings:
        if not isinstance(entry, Mapping) or "path" not in entry:
            raise InputError(f"Some of the datasets are in TRL's form, so each needs a 'path', but one is {entry!r}.")
        for key in entry:
            require_known("key of a data set in TRL's form:", key, [field.name for field in fields(DatasetConfig)])
    try:
        rows = get_dataset(DatasetMixtureConfig(list(map(dict, mappings)), streaming=is_streamed))["train"]
    except Exception as error:
        # The Hub's clients have no common class of error.
        raise InputError(f"Cannot load the datasets: {error}") from error
    return _with_prompts(rows, "The data")


def load_stream(name: str, config: str | None, split: str) -> IterableDataset:
    if name in TASKS or is_file_name(name):
        raise InputError(f"dataset_streaming is for a Hub id or a folder of ready prompts, and '{name}' is neither.")
    try:
        rows = datasets.load_dataset(name, config, split=split, streaming=True)
    except Exception as error:
        # The Hub's clients have no common class of error.
        raise InputError(f"Cannot stream the split '{split}' of '{name}': {error}") from error
    return _with_prompts(rows, f"The stream '{name}'")


def first_rows(rows: Rows) -> Dataset:
    """The rows that can be checked before training, which in a stream are only the first."""
    return rows if isinstance(rows, Dataset) else Dataset.from_list(list(rows.take(16)), on_mixed_types="use_json")


def _with_prompts(rows: Rows, title: str) -> Rows:
    require_column(["prompt"], first_rows(rows).column_names, title)
    return rows
