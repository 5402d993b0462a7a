"""`trl-shaping sft`."""

from collections.abc import Sequence
from typing import Any

from datasets import Dataset
from trl import ModelConfig, SFTConfig, SFTTrainer

from .._names import InputError, require_column
from ..answers.golds import gold_as_text
from ..answers.tags import think_answer
from .data import DataArguments, load_splits
from .parsing import parse
from .running import FolderArguments, guard_folder, train_and_save, trainer_arguments


def run(arguments: Sequence[str]) -> None:
    train_and_save(build_trainer(arguments))


def build_trainer(arguments: Sequence[str]) -> SFTTrainer:
    data, folder, model, args = parse("sft", arguments, (DataArguments, FolderArguments, ModelConfig, SFTConfig))
    guard_folder(folder, args)
    train, test = load_splits(data, evaluates=args.eval_strategy != "no" or args.eval_on_start)
    return SFTTrainer(
        train_dataset=with_targets(train), eval_dataset=test and with_targets(test), **trainer_arguments(model, args)
    )


def with_targets(rows: Dataset) -> Dataset:
    """TRL's prompt-completion layout. A row's target is its trace, or an empty think block, and then its gold."""
    require_column(["completion", "answer"], rows.column_names, "sft")
    if "completion" in rows.column_names:
        return rows
    return rows.map(_target, with_indices=True, desc="Writing targets")


def _target(row: dict[str, Any], index: int) -> dict[str, Any]:
    gold = row["answer"]
    if gold in (None, "", []):
        raise InputError(f"Row {index + 1} of the data has no answer to train on.")
    text = think_answer(row.get("reasoning") or "", gold_as_text(gold))
    return {"completion": text if isinstance(row["prompt"], str) else [{"role": "assistant", "content": text}]}
