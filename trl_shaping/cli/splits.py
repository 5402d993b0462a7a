"""A command's training and evaluation data."""

import logging
import random
from dataclasses import dataclass

from datasets import Dataset

from .._names import InputError, setting
from ..tasks import load_task
from ..tasks.rows import MissingSplitError
from .yaml_text import inline_mapping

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
    global_batch_size: int | None = setting(
        None, "Rollouts, or rows for sft, in an optimiser step on any number of processes. It sets the accumulation."
    )


def load_split(data: TaskArguments, split: str, as_strings: bool = False) -> Dataset:
    """`as_strings` is for a model with no chat template."""
    if data.dataset_name is None:
        raise InputError("dataset_name is not set.")
    options = ({"chat": False} if as_strings else {}) | inline_mapping("dataset_options", data.dataset_options)
    if data.dataset_config is not None:
        options = options | {"config": data.dataset_config}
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
    if len(test) == len(train) and test["prompt"][:] == train["prompt"][:]:  # a single file is every split
        train, test = hold_out(train, "prompt", data.test_split_size)
        logger.warning("The data has no test split, so %d of its rows are held out.", len(test))
    if data.max_eval_samples is not None and data.max_eval_samples < len(test):
        test = test.shuffle(seed=0).select(range(data.max_eval_samples))
    return train, test


def hold_out(rows: Dataset, column: str, share: float) -> tuple[Dataset, Dataset]:
    """By `column`, so that a repeated value is never on both sides, and the same for every run's seed."""
    values = [repr(value) for value in rows[column]]
    distinct = list(dict.fromkeys(values))
    count = max(1, round(share * len(distinct)))
    if not 0 < share < 1 or count >= len(distinct):
        raise InputError(f"Cannot hold out test_split_size={share} of {len(distinct)} distinct {column}(s).")
    held_out = set(random.Random(0).sample(distinct, count))
    train = rows.select([i for i, value in enumerate(values) if value not in held_out])
    return train, rows.select([i for i, value in enumerate(values) if value in held_out])
