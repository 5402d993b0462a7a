"""A job's last step: the model takes the place of an older one only once it is whole."""

from contextlib import nullcontext
from pathlib import Path

from transformers import Trainer

from .._utils.files import files_written_whole, holds, remove_unfinished, require_writable
from .._utils.patching import patched
from .._utils.ranks import gather
from ..runs.checkpoints import mark_current, saving_whole
from ..runs.folder import STATE_FILE

_ADAPTER_FILES = ("adapter_config.json", "adapter_model.safetensors")
_MODEL_FILES = ("config.json", "model*.safetensors", "model.safetensors.index.json")


def require_room(trainer: Trainer) -> None:
    """Checks for the least that the save will take, which is the weights that are trained."""
    if trainer.args.should_save:
        run = Path(trainer.args.output_dir)
        trained = [weight for weight in trainer.model.parameters() if weight.requires_grad]
        size = sum(weight.numel() * weight.element_size() for weight in trained)
        remove_unfinished(run)
        require_writable(run, size)


def save_whole_model(trainer: Trainer) -> None:
    """Saves the model in `output_dir`, and pushes it to the Hub if that was asked for. Every rank must call this."""
    run = Path(trainer.args.output_dir)
    args = trainer.args
    with files_written_whole(run) if args.should_save else nullcontext() as staging:
        # A rank that saves nothing still passes a folder, so it takes the first rank's.
        first = gather([staging])[0]
        with saving_whole(trainer), patched(trainer, push_to_hub=_nothing):
            trainer.save_model(str(staging or first))
        trainer.accelerator.wait_for_everyone()
        if staging:
            trainer.state.save_to_json(staging / STATE_FILE)
            # An adapter that is saved into its base model's folder needs the weights that are there.
            is_base = run.resolve() == Path(trainer.model.config.name_or_path).resolve()
            _remove_older_model(run, keeps_base=is_base and not holds(staging, _MODEL_FILES))
    if args.should_save:
        mark_current(run)
    trainer.accelerator.wait_for_everyone()
    if args.push_to_hub:
        with patched(trainer, save_model=_nothing):
            trainer.push_to_hub(commit_message="Model save", revision=args.hub_revision)


def _nothing(*args: object, **kwargs: object) -> None:
    """Stands in for `save_model` or `push_to_hub`, since in transformers each of them calls the other."""


def _remove_older_model(folder: Path, keeps_base: bool) -> None:
    """Removes the old model, or transformers would load an old adapter onto new weights, or the reverse."""
    patterns = list(_ADAPTER_FILES)
    if not keeps_base:
        patterns.extend(_MODEL_FILES)
    for pattern in patterns:
        for file in folder.glob(pattern):
            file.unlink()
