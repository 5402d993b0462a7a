"""The `sft` job."""

from typing import Any

from datasets import Dataset
from trl import ModelConfig, SFTConfig, SFTTrainer

from .._utils.errors import InputError, require_column
from .._utils.settings import Config
from ..answers.golds import gold_as_text
from ..answers.tags import think_answer
from ..runs.resumable import ResumableTrainer
from ..sampling.checkpoints import lacks_chat_template
from ..tasks.splits import DataArguments, load_splits
from .running import (
    BatchArguments,
    FolderArguments,
    record_settings,
    train_and_save,
    trainer_arguments,
    training_settings,
)

SETTINGS = (DataArguments, BatchArguments, FolderArguments, ModelConfig, SFTConfig)


class _SFTTrainer(ResumableTrainer, SFTTrainer):
    pass


def sft(config: Config = None, **keys: object) -> SFTTrainer:
    """Fine-tune a model on a task's traces and answers, save it in `output_dir`, and return the trainer.

    Args:
        config: A YAML file, or a mapping of keys.
        **keys: `dataset_name` and the other keys that `trl-shaping sft --help` lists, and those of TRL's `SFTConfig`
            and `ModelConfig`. They win over the config.
    """
    return train_and_save(build_sft_trainer(config, **keys))


def build_sft_trainer(config: Config = None, **keys: object) -> SFTTrainer:
    data, batch, folder, model, args = training_settings(SETTINGS, config, keys)
    as_strings = not args.chat_template_path and lacks_chat_template(model.model_name_or_path, args.trust_remote_code)
    evaluates = args.eval_strategy != "no" or args.eval_on_start
    train, test = load_splits(data, evaluates, as_strings)
    train = with_targets(train)
    if test:
        test = with_targets(test)
    trainer = _SFTTrainer(train_dataset=train, eval_dataset=test, **trainer_arguments(model, args))
    record_settings(trainer, data, batch, folder, model)
    return trainer


def with_targets(rows: Dataset) -> Dataset:
    """TRL's prompt-completion layout. A row's target is its trace, or an empty think block, and then its gold."""
    require_column(["completion", "answer"], rows.column_names, "sft")
    if "completion" not in rows.column_names:
        return rows.map(_target, with_indices=True, desc="Writing targets")
    # TRL needs a prompt and its completion to be both strings or both messages.
    if isinstance(rows[0]["completion"], str) and not isinstance(rows[0]["prompt"], str):
        return rows.map(lambda row: _completion(row, row["completion"]))
    return rows


def _target(row: dict[str, Any], index: int) -> dict[str, Any]:
    gold = row["answer"]
    if gold in (None, "", []):
        raise InputError(f"Row {index + 1} of the data has no answer to train on.")
    return _completion(row, think_answer(row.get("reasoning") or "", gold_as_text(gold)))


def _completion(row: dict[str, Any], text: str) -> dict[str, Any]:
    if isinstance(row["prompt"], str):
        return {"completion": text}
    return {"completion": [{"role": "assistant", "content": text}]}
