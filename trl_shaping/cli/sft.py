"""`trl-shaping sft`."""

from collections.abc import Sequence
from typing import Any

from datasets import Dataset
from trl import ModelConfig, SFTConfig, SFTTrainer

from .._names import InputError, require_column
from .._run_record import RecordsRun
from ..answers.golds import gold_as_text
from ..answers.tags import think_answer
from ..sampling.checkpoints import lacks_chat_template
from .parsing import parse
from .running import FolderArguments, guard_folder, record_settings, train_and_save, trainer_arguments
from .splits import DataArguments, load_splits


class _SFTTrainer(RecordsRun, SFTTrainer):
    pass


def run(arguments: Sequence[str]) -> None:
    train_and_save(build_trainer(arguments))


def build_trainer(arguments: Sequence[str]) -> SFTTrainer:
    data, folder, model, args = parse("sft", arguments, (DataArguments, FolderArguments, ModelConfig, SFTConfig))
    guard_folder(folder, args)
    as_strings = not args.chat_template_path and lacks_chat_template(model.model_name_or_path, args.trust_remote_code)
    train, test = load_splits(data, args.eval_strategy != "no" or args.eval_on_start, as_strings)
    trainer = _SFTTrainer(
        train_dataset=with_targets(train), eval_dataset=test and with_targets(test), **trainer_arguments(model, args)
    )
    record_settings(trainer, data, model)
    return trainer


def with_targets(rows: Dataset) -> Dataset:
    """TRL's prompt-completion layout. A row's target is its trace, or an empty think block, and then its gold."""
    require_column(["completion", "answer"], rows.column_names, "sft")
    if "completion" in rows.column_names:
        is_half_chat = isinstance(rows[0]["completion"], str) and not isinstance(rows[0]["prompt"], str)
        return rows.map(lambda row: _completion(row, row["completion"])) if is_half_chat else rows
    return rows.map(_target, with_indices=True, desc="Writing targets")


def _target(row: dict[str, Any], index: int) -> dict[str, Any]:
    gold = row["answer"]
    if gold in (None, "", []):
        raise InputError(f"Row {index + 1} of the data has no answer to train on.")
    return _completion(row, think_answer(row.get("reasoning") or "", gold_as_text(gold)))


def _completion(row: dict[str, Any], text: str) -> dict[str, Any]:
    return {"completion": text if isinstance(row["prompt"], str) else [{"role": "assistant", "content": text}]}
