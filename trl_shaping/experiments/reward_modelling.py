"""The `reward-model` job."""

from dataclasses import dataclass
from pathlib import Path

from datasets import Dataset, concatenate_datasets
from trl import ModelConfig

from .._utils.errors import InputError, printable
from .._utils.settings import Config, setting
from ..reward_model.config import ProcessRewardConfig
from ..reward_model.model_card import results_table
from ..reward_model.scores import find_teachers, read_scores
from ..reward_model.targets import TARGETS_FILE, read_targets
from ..reward_model.trainer import ProcessRewardTrainer
from ..tasks.files import existing, is_file_name, read_file, read_hub
from ..tasks.splits import hold_out
from .running import (
    BatchArguments,
    FolderArguments,
    record_settings,
    train_and_save,
    trainer_arguments,
    training_settings,
)


@dataclass
class TargetArguments:
    dataset_name: str | None = setting(None, "The output_dir of `traces`, or a file or a Hub id with such rows.")
    test_split_size: float = setting(0.1, "The share of questions to hold out for evaluation. 0 trains on all.")


SETTINGS = (TargetArguments, BatchArguments, FolderArguments, ModelConfig, ProcessRewardConfig)


def train_reward_model(config: Config = None, **keys: object) -> ProcessRewardTrainer:
    """Train the process reward model, save it with its errors on held-out questions, and return the trainer.

    Args:
        config: A YAML file, or a mapping of keys.
        **keys: `dataset_name`, which is the `output_dir` of `collect_traces`, `test_split_size`, and the keys of
            `ProcessRewardConfig` and of TRL's `ModelConfig`. They win over the config.
    """
    trainer = train_and_save(build_reward_model_trainer(config, **keys))
    if trainer.eval_dataset is not None:
        metrics = trainer.evaluate()
        trainer.save_metrics("eval", metrics, combined=False)
        trainer.accelerator.print(printable(results_table(trainer.teachers, metrics)))
        trainer.create_model_card()
    return trainer


def build_reward_model_trainer(config: Config = None, **keys: object) -> ProcessRewardTrainer:
    data, batch, folder, model, args = training_settings(SETTINGS, config, keys)
    rows = _read_rows(data.dataset_name)
    # The scores are checked before the split, so that an error names the row of the user's file.
    read_scores(rows, find_teachers(rows, args.teachers))
    train = rows
    test = None
    if data.test_split_size:
        train, test = hold_out(rows, "question", data.test_split_size)
    if test is None and args.eval_strategy != "no":
        raise InputError("eval_strategy is set, but test_split_size is 0.")
    trainer = ProcessRewardTrainer(train_dataset=train, eval_dataset=test, **trainer_arguments(model, args))
    record_settings(trainer, data, batch, folder, model)
    return trainer


def _read_rows(name: str | None) -> Dataset:
    """The rows to train on, from a folder of `traces`, a file or the Hub."""
    if name is None:
        raise InputError("dataset_name is not set.")
    path = Path(name).expanduser()
    if path.is_dir():
        return read_targets(existing(path / TARGETS_FILE))
    if path.suffix.lower() == ".parquet":
        return read_targets(existing(path))
    tables = [read_file(existing(path))] if is_file_name(name) else read_hub(name, "train")
    return concatenate_datasets([table.dataset() for table in tables])
