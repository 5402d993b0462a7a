"""The steps that all training jobs share: read the settings, guard the folder, train and save."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import torch
from transformers import AutoConfig, Trainer, TrainingArguments
from trl import ModelConfig, get_peft_config, get_quantization_config

from .._utils.errors import InputError, require_positive
from .._utils.files import holds, require_writable
from .._utils.mistakes import Mistakes
from .._utils.ranks import gather
from .._utils.settings import Config, build_settings, read_settings, setting
from .._utils.yaml_text import inline_yaml
from ..runs.checkpoints import has_whole_state, mark_replaced
from ..runs.folder import STATE_FILE, checkpoints, is_replaced
from ..runs.locks import TRAINING_LOCK, training_lock
from ..runs.resumable import ResumableTrainer
from ..sampling.checkpoints import loading_model
from .saving import require_room, save_whole_model

Trained = TypeVar("Trained", bound=Trainer)

_SIGNS_OF_A_FINISHED_RUN = ("*.safetensors", STATE_FILE)
_SIGNS_OF_A_RUN = ("checkpoint-*", *_SIGNS_OF_A_FINISHED_RUN)


@dataclass
class FolderArguments:
    overwrite_output_dir: bool = setting(False, "Train into an output_dir that already holds a run.")


@dataclass
class BatchArguments:
    global_batch_size: int | None = setting(
        None, "Rollouts or rows in an optimiser step on any number of processes. It sets the accumulation."
    )


def training_settings(types: Sequence[type], config: Config, keywords: Mapping[str, object]) -> list[Any]:
    """An instance of each of `types`, which end with `FolderArguments`, `ModelConfig` and the trainer's config."""
    mistakes = Mistakes()
    values = with_cpu_defaults(read_settings(types, config, keywords, mistakes))
    if values.get("global_batch_size") is not None:
        with mistakes.noted():
            values |= _accumulation(values)
    settings = build_settings(types, values, mistakes)
    *_, folder, _, args = settings
    run = Path(args.output_dir)
    if any(gather([(run / TRAINING_LOCK).exists()])):
        # The lock is taken and released, so that a folder in use is refused now and not after the model has loaded.
        with training_lock(run):
            pass
    if args.should_save:
        require_writable(run)
    _guard_folder(folder.overwrite_output_dir, args)
    return settings


def with_cpu_defaults(values: dict[str, Any]) -> dict[str, Any]:
    """Adds defaults for a machine with no accelerator, where TRL's default of bf16 would stop the run."""
    if torch.accelerator.is_available():
        return values
    return {"use_cpu": True, "bf16": False} | values


def _accumulation(values: Mapping[str, Any]) -> dict[str, int]:
    """The settings that give `global_batch_size`, with micro-batches no larger than the config's."""
    size = values["global_batch_size"]
    processes = int(os.environ.get("WORLD_SIZE", 1))
    largest = values.get("per_device_train_batch_size", TrainingArguments.per_device_train_batch_size)
    require_positive(int, global_batch_size=size, per_device_train_batch_size=largest)
    if values.get("gradient_accumulation_steps", 1) != 1:
        raise InputError("Set either global_batch_size or gradient_accumulation_steps.")
    if size % processes:
        raise InputError(f"global_batch_size={size} cannot be shared equally among {processes} processes.")
    per_process = size // processes
    # The micro-batch is the largest that fits and that divides a process's share evenly.
    micro_batch = max(rows for rows in range(1, largest + 1) if per_process % rows == 0)
    return {"per_device_train_batch_size": micro_batch, "gradient_accumulation_steps": per_process // micro_batch}


def _guard_folder(overwrites: bool, args: TrainingArguments) -> None:
    """Refuses an `output_dir` that holds a run, unless the user asked to resume that run or to overwrite it."""
    run = Path(args.output_dir)
    choice = _checkpoint(args)
    if overwrites or _continues(run, choice) or not holds(run, _SIGNS_OF_A_RUN):
        return
    if choice is None:
        remedy = "set resume_from_checkpoint or overwrite_output_dir"
    elif choice is True and not holds(run, _SIGNS_OF_A_FINISHED_RUN):
        # The run was killed before its first checkpoint was complete, so there is nothing to lose.
        return
    else:
        remedy = "set overwrite_output_dir, since there is no checkpoint of that run to resume from here"
    raise InputError(f"'{run}' already holds a run. Choose another output_dir, or {remedy}.")


def trainer_arguments(model: ModelConfig, args: TrainingArguments) -> dict[str, Any]:
    """The arguments that say which model a TRL trainer loads, and how."""
    if model.model_name_or_path is None:
        raise InputError("model_name_or_path is not set.")
    defaults = {"revision": model.model_revision, "attn_implementation": model.attn_implementation}
    args.model_init_kwargs = defaults | {"dtype": model.dtype} | (args.model_init_kwargs or {})
    # Reading the config alone finds a wrong name or revision at once, and gives a clear error for it.
    with loading_model(model.model_name_or_path):
        revision = args.model_init_kwargs["revision"]
        AutoConfig.from_pretrained(
            model.model_name_or_path, revision=revision, trust_remote_code=args.trust_remote_code
        )
    return {
        "model": model.model_name_or_path,
        "args": args,
        "peft_config": get_peft_config(model),
        "quantization_config": get_quantization_config(model),
    }


def record_settings(trainer: ResumableTrainer, *settings: object) -> None:
    """Adds the job's settings to `run.json`. Each of `settings` is an instance of a dataclass."""
    recorded = {}
    for part in settings:
        for key, value in vars(part).items():
            # A flag gives an entry as YAML text and a file gives it as a mapping. Both are recorded alike.
            if isinstance(value, list):
                value = [inline_yaml(entry) for entry in value]
            recorded[key] = value
    trainer._record.job_settings = recorded


def train_and_save(trainer: Trained) -> Trained:
    run = Path(trainer.args.output_dir)
    choice = _checkpoint(trainer.args)
    with training_lock(run):
        # The folder is checked again, since another run may have ended here while this one loaded its model.
        _guard_folder(trainer._record.job_settings["overwrite_output_dir"], trainer.args)
        require_room(trainer)
        if not any(gather([_continues(run, choice)])):
            if trainer.args.should_save:
                mark_replaced(run)
            # Nothing to resume from is no error, so that one command serves for the first start and each restart.
            if choice is True:
                trainer.accelerator.print(f"'{run}' has no checkpoint to resume from, so the run starts at step 0.")
                choice = None
        trainer.train(resume_from_checkpoint=choice)
        save_whole_model(trainer)
    return trainer


def _continues(run: Path, choice: str | bool | None) -> bool:
    """Whether the choice of checkpoint carries on the run in this folder."""
    if isinstance(choice, str):
        return Path(choice).resolve().parent == run.resolve()
    current = [folder for folder in checkpoints(run).values() if not is_replaced(folder)]
    # A kill can leave only the newest checkpoint incomplete, so of two there is always one to resume from.
    return bool(choice) and (len(current) > 1 or any(map(has_whole_state, current)))


def _checkpoint(args: TrainingArguments) -> str | bool | None:
    """The value of `resume_from_checkpoint`, where a flag's text "true" or "false" is not taken for a folder."""
    value: str | bool | None = args.resume_from_checkpoint
    if str(value).lower() == "true":
        return True
    if str(value).lower() == "false":
        return None
    return value
