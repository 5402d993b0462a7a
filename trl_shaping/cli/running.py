"""What `train` and `sft` do alike: guard the folder, describe the model, train and save."""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from transformers import AutoConfig, TrainingArguments
from trl import ModelConfig, get_peft_config, get_quantization_config

from .._checkpoints import STATE_FILE, checkpoints, is_finished, is_replaced, mark_replaced, saving_whole
from .._files import holds
from .._names import InputError, setting
from .._ranks import gather
from .yaml_text import inline_yaml

_SIGNS_OF_A_FINISHED_RUN = ("*.safetensors", STATE_FILE)
_SIGNS_OF_A_RUN = ("checkpoint-*", *_SIGNS_OF_A_FINISHED_RUN)
_ADAPTER_FILES = ("adapter_config.json", "adapter_model.safetensors")
_MODEL_FILES = ("config.json", "model*.safetensors", "model.safetensors.index.json")


@dataclass
class FolderArguments:
    overwrite_output_dir: bool = setting(False, "Train into an output_dir that already holds a run.")


def guard_folder(folder: FolderArguments, args: TrainingArguments) -> None:
    run, choice = Path(args.output_dir), _checkpoint(args)
    if folder.overwrite_output_dir or _continues(run, choice) or not holds(run, _SIGNS_OF_A_RUN):
        return
    if choice is None:
        remedy = "set resume_from_checkpoint or overwrite_output_dir"
    elif choice is True and not holds(run, _SIGNS_OF_A_FINISHED_RUN):
        return  # killed before its first checkpoint was whole
    else:
        remedy = "set overwrite_output_dir, since there is no checkpoint of that run to resume from here"
    raise InputError(f"'{run}' already holds a run. Choose another output_dir, or {remedy}.")


def trainer_arguments(model: ModelConfig, args: Any) -> dict[str, Any]:
    """The arguments that say which model a TRL trainer loads, and how."""
    if model.model_name_or_path is None:
        raise InputError("model_name_or_path is not set.")
    defaults = {"revision": model.model_revision, "attn_implementation": model.attn_implementation}
    args.model_init_kwargs = defaults | {"dtype": model.dtype} | (args.model_init_kwargs or {})
    try:
        revision = args.model_init_kwargs["revision"]
        AutoConfig.from_pretrained(
            model.model_name_or_path, revision=revision, trust_remote_code=args.trust_remote_code
        )
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot load the model '{model.model_name_or_path}': {error}") from error
    return {
        "model": model.model_name_or_path,
        "args": args,
        "peft_config": get_peft_config(model),
        "quantization_config": get_quantization_config(model),
    }


def record_settings(trainer: Any, *parsed: Any) -> None:
    """For `run.json`, beside the trainer's own."""
    settings = {key: value for part in parsed for key, value in asdict(part).items()}
    trainer._command_settings = {
        key: list(map(inline_yaml, value)) if isinstance(value, list) else value for key, value in settings.items()
    }


def train_and_save(trainer: Any, afterwards: Callable[[], None] | None = None) -> None:
    run, choice = Path(trainer.args.output_dir), _checkpoint(trainer.args)
    if not any(gather([_continues(run, choice)])):
        if trainer.args.should_save:
            mark_replaced(run)
        if choice is True:  # so that one command serves for the first start and for each restart
            trainer.accelerator.print(f"'{run}' has no checkpoint to resume from, so the run starts at step 0.")
            choice = None
    trainer.train(resume_from_checkpoint=choice)
    if trainer.args.should_save:
        _remove_older_model(run, trainer.model.config.name_or_path)
    with saving_whole(trainer):
        trainer.save_model()  # which also pushes to the Hub if the config says so
    trainer.save_state()
    if afterwards:
        afterwards()
    trainer.accelerator.print(f"Saved to {trainer.args.output_dir}")
    trainer.end()


def _remove_older_model(folder: Path, base_model: str) -> None:
    """transformers would combine an overwritten run's adapter with the new weights, or its weights with the new one."""
    is_base = folder.resolve() == Path(base_model).resolve()
    for pattern in _ADAPTER_FILES + (() if is_base else _MODEL_FILES):
        for file in folder.glob(pattern):
            file.unlink()


def _continues(run: Path, choice: str | bool | None) -> bool:
    """Whether the choice of checkpoint carries on the run in this folder."""
    if isinstance(choice, str):
        return Path(choice).resolve().parent == run.resolve()
    own = [folder for folder in checkpoints(run).values() if not is_replaced(folder)]
    return bool(choice) and (len(own) > 1 or any(map(is_finished, own)))


def _checkpoint(args: TrainingArguments) -> str | bool | None:
    value = args.resume_from_checkpoint
    return {"true": True, "false": None}.get(str(value).lower(), value)
