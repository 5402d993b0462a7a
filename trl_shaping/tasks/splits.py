"""A job's training and evaluation data."""

import contextlib
import json
import logging
import random
from collections import defaultdict
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import cast

import pyarrow as pa
from datasets import Dataset, Json, Value, concatenate_datasets, interleave_datasets

from .._utils.errors import InputError, require_positive
from .._utils.names import split_entry
from .._utils.settings import setting
from .._utils.yaml_text import inline_mapping
from .as_in_trl import Rows, is_in_trls_form, load_stream, load_trl_mixture
from .catalogue import TASKS
from .files import is_file_name
from .loading import load_task
from .rows import MissingSplitError
from .worked import GENERATED

logger = logging.getLogger(__name__)


@dataclass
class TaskArguments:
    dataset_name: str | None = setting(None, "A known task, a Hub id or a file.")
    dataset_path: str | None = setting(None, "A local copy of a known task.")
    dataset_config: str | None = setting(None, "The config name of a Hub data set.")
    dataset_options: str | None = setting(None, "A mapping of the task's options, such as '{split_by: item}'.")
    dataset_train_split: str = setting("train", "The split to train on.")


@dataclass
class DataArguments(TaskArguments):
    dataset_test_split: str = setting("test", "The split to evaluate on.")
    test_split_size: float = setting(0.05, "The share of prompts to hold out for evaluation if there is no test split.")
    max_eval_samples: int | None = setting(None, "Evaluate on a sample of this many rows.")


@dataclass
class MixedDataArguments(DataArguments):
    datasets: list[str] = setting(
        [], "In place of dataset_name: tasks or files to mix, each as '{name: gsm8k, source: maths, weight: 2}'."
    )
    dataset_streaming: bool = setting(False, "Stream dataset_name, whose rows must have their prompts ready.")
    streaming: bool = setting(False, "Stream the datasets, if they are in TRL's form with 'path'.")


def load_training_data(
    data: MixedDataArguments, source_column: str, evaluates: bool, as_strings: bool
) -> tuple[Rows, Rows | None]:
    """The rows to train on and those to evaluate on. A mixture in our form names its sources in `source_column`."""
    is_trls = is_in_trls_form(data.datasets)
    if (is_trls or data.dataset_streaming) and data.dataset_options:
        raise InputError(
            "dataset_options has no effect on a stream or on datasets in TRL's form, whose rows are ready."
        )
    if is_trls:
        return _split_like_trl(load_trl_mixture(data.datasets, data.streaming), data, evaluates)
    if data.datasets and (data.streaming or data.dataset_streaming):
        raise InputError("Only datasets in TRL's form, each with a 'path', can be streamed.")
    if data.datasets:
        return load_mixture(data, source_column, evaluates, as_strings)
    if data.dataset_streaming and data.dataset_name:
        stream = partial(load_stream, data.dataset_name, data.dataset_config)
        test = stream(data.dataset_test_split) if evaluates else None
        if test is not None and data.max_eval_samples:
            test = test.take(data.max_eval_samples)
        return stream(data.dataset_train_split), test
    return load_splits(data, evaluates, as_strings)


def _split_like_trl(rows: Rows, data: DataArguments, evaluates: bool) -> tuple[Rows, Rows | None]:
    # TRL holds rows out whenever the size is given. A value that was read from a config is never the default's object.
    if not evaluates and data.test_split_size is DataArguments.test_split_size:
        return rows, None
    if not isinstance(rows, Dataset):
        raise InputError("No test split can be held out of streamed datasets.")
    try:
        # The seed is fixed, so that all ranks and all restarts hold out the same rows.
        splits = rows.train_test_split(data.test_split_size, seed=0)
    except ValueError as error:
        raise InputError(f"Cannot hold out test_split_size={data.test_split_size}: {error}") from error
    return splits["train"], _sample_of(splits["test"], data.max_eval_samples) if evaluates else None


def _sample_of(rows: Dataset, count: int | None) -> Dataset:
    return rows if count is None or count >= len(rows) else rows.shuffle(seed=0).select(range(count))


def load_split(data: TaskArguments, split: str, as_strings: bool = False) -> Dataset:
    """`as_strings` gives plain-text prompts, for a model with no chat template."""
    if data.dataset_name is None:
        raise InputError("dataset_name is not set.")
    options = inline_mapping("dataset_options", data.dataset_options)
    if as_strings:
        options.setdefault("chat", False)
    if data.dataset_config is not None:
        options["config"] = data.dataset_config
    return load_task(data.dataset_name, split, data.dataset_path, **options)


def load_splits(data: DataArguments, evaluates: bool, as_strings: bool) -> tuple[Dataset, Dataset | None]:
    train = load_split(data, data.dataset_train_split, as_strings)
    if not evaluates:
        return train, None

    try:
        test = load_split(data, data.dataset_test_split, as_strings)
    except MissingSplitError:
        if data.dataset_test_split != DataArguments.dataset_test_split:
            raise
        test = train
    # A single file gives the same rows for every split.
    if len(test) == len(train) and test["prompt"][:] == train["prompt"][:]:
        train, test = hold_out(train, "prompt", data.test_split_size)
        logger.warning("The data has no test split, so %d of its rows are held out.", len(test))
    return train, _sample_of(test, data.max_eval_samples)


def load_mixture(
    data: MixedDataArguments, column: str, evaluates: bool, as_strings: bool
) -> tuple[Dataset, Dataset | None]:
    """Each row is drawn from a source by the weights, until all have been used up. `column` gets the source's name."""
    if data.dataset_name is not None:
        raise InputError("Set either dataset_name or datasets.")
    trains = []
    tests = []
    weights = []
    for entry in data.datasets:
        name, options = split_entry("data set", entry)
        source = str(options.pop("source", Path(name).stem if is_file_name(name) else name))
        weights.append(options.pop("weight", 1))
        require_positive(float, weight=weights[-1])
        part = replace(
            data,
            dataset_name=name,
            dataset_path=options.pop("path", data.dataset_path if name in TASKS and name not in GENERATED else None),
            dataset_train_split=options.pop("split", data.dataset_train_split),
            dataset_options=cast(str, inline_mapping("dataset_options", data.dataset_options) | options),
        )
        train, test = load_splits(part, evaluates, as_strings)
        trains.append(_with_source(train, column, source))
        if test is not None:
            tests.append(_with_source(test, column, source))
    trains = _with_common_types(trains)
    try:
        shares = [weight / sum(weights) for weight in weights]
        mixed = interleave_datasets(trains, shares, seed=0, stopping_strategy="all_exhausted")
        return mixed, concatenate_datasets(_with_common_types(tests)) if evaluates else None
    except ValueError as error:
        hint = "If some prompts are texts and others chats, give those data sets `chat: true`."
        raise InputError(f"The data sets cannot be mixed: {error} {hint}") from error


def _with_source(rows: Dataset, column: str, source: str) -> Dataset:
    if column in rows.column_names:
        rows = rows.remove_columns(column)
    return rows.add_column(column, [source] * len(rows))


def _with_common_types(parts: list[Dataset]) -> list[Dataset]:
    """Turns a column whose type differs between the parts into JSON, so that each row keeps its own value."""
    types = defaultdict(set)
    for part in parts:
        for name, feature in part.features.items():
            # TRL cannot take a mix of texts and chats as prompts, so that stays an error.
            if name != "prompt" and feature != Value("null"):
                types[name].add(repr(feature))
    for name in types:
        if len(types[name]) > 1:
            parts = [_as_json(part, name) if name in part.column_names else part for part in parts]
    return parts


def _as_json(rows: Dataset, column: str) -> Dataset:
    texts = [None if value is None else json.dumps(value, default=str) for value in rows[column]]
    return rows.remove_columns(column).add_column(column, pa.array(texts, pa.string())).cast_column(column, Json())


def load_every_split(task: str, split: str | None, path: str | None, options: dict[str, object]) -> dict[str, Dataset]:
    """The splits by name, or only `split` if it is given."""
    # A single file has no splits, except where a known task makes its own from it.
    if task == "gsm8k":
        is_whole_file = is_file_name(path or "")
    else:
        is_whole_file = task not in TASKS and (is_file_name(task) or Path(task, "state.json").is_file())
    if split or is_whole_file:
        return {split or "all": load_task(task, split, path, **options)}
    splits = {}
    for name in TASKS[task].sizes if task in TASKS else ("train", "validation", "test"):
        with contextlib.suppress(MissingSplitError):
            splits[name] = load_task(task, name, path, **options)
    # If there is no split at all, this call raises an error that says why.
    return splits or {"all": load_task(task, None, path, **options)}


def hold_out(rows: Dataset, column: str, share: float) -> tuple[Dataset, Dataset]:
    """Training and test rows that share no value of `column`. The split does not depend on the run's seed."""
    values = [repr(value) for value in rows[column]]
    distinct = list(dict.fromkeys(values))
    count = max(1, round(share * len(distinct)))
    if not 0 < share < 1 or count >= len(distinct):
        raise InputError(f"Cannot hold out test_split_size={share} of {len(distinct)} distinct {column}(s).")
    held_out = set(random.Random(0).sample(distinct, count))
    train = rows.select([i for i, value in enumerate(values) if value not in held_out])
    return train, rows.select([i for i, value in enumerate(values) if value in held_out])
