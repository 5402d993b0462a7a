"""Telling whole checkpoints from half-written ones.

transformers writes `trainer_state.json` last. Our trainers wait for all ranks before it, so it marks a finished save.
"""

import json
import logging
import os
import shutil
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError, safe_open
from transformers import Trainer

from .._utils.errors import InputError
from .._utils.files import holds
from .._utils.patching import patched
from .._utils.ranks import gather, rank
from .folder import REPLACED_MARK, STATE_FILE, checkpoints, is_replaced

logger = logging.getLogger(__name__)

REFERENCE_FILE = "reference.pt"
_WEIGHTS = ("*.safetensors", "*/adapter_model.*", "*model*.bin", "pytorch_model_fsdp*", "global_step*")
_OPTIMISER = ("optimizer*", "global_step*")
_RANDOM_STATE = ("rng_state*.pth",)
_SAVED_BY_TORCH = (*_RANDOM_STATE, "*_states.pt", "optimizer.*", "scheduler.*", REFERENCE_FILE)


def checkpoint_to_resume(choice: str | os.PathLike[str] | bool | None, run: Path) -> Path | None:
    """The checkpoint that `resume_from_checkpoint` means, which must be whole. Every rank must call this."""
    if not choice:
        return None
    if choice is True:
        return _last_whole_checkpoint(run)
    fault = _fault_on_any_rank(Path(choice))
    if fault:
        raise InputError(f"Cannot resume from '{choice}': {fault}.")
    return Path(choice)


def mark_unfinished(folder: Path) -> None:
    """Call before saving over a checkpoint, so that a kill cannot leave a mixture of two saves that looks whole."""
    (folder / STATE_FILE).unlink(missing_ok=True)
    if is_replaced(folder):
        shutil.rmtree(folder)


@contextmanager
def saving_whole(trainer: Trainer) -> Iterator[None]:
    """Under FSDP's sharded state dict, `save_model` would write nothing at all."""
    if not trainer.is_fsdp_enabled:
        yield
        return
    plugin = trainer.accelerator.state.fsdp_plugin
    with patched(plugin, state_dict_type=None, state_dict_config=None, optim_state_dict_config=None):
        plugin.set_state_dict_type("FULL_STATE_DICT")
        yield


def _last_whole_checkpoint(run: Path) -> Path:
    for step in sorted(set(gather(list(checkpoints(run)))), reverse=True):
        folder = run / f"checkpoint-{step}"
        is_stale = any(gather([is_replaced(folder)]))
        fault = "it belongs to a run that was overwritten" if is_stale else _fault_on_any_rank(folder)
        if not fault:
            return folder
        if rank() == 0:
            logger.warning("Passing over '%s': %s.", folder, fault)
    raise InputError(f"'{run}' has no whole checkpoint to resume from.")


def mark_replaced(run: Path) -> None:
    """Marks the checkpoints and the final model as an earlier run's."""
    if holds(run, ["*.safetensors", STATE_FILE]):
        (run / REPLACED_MARK).touch()
    for folder in checkpoints(run).values():
        times = folder.stat()
        (folder / REPLACED_MARK).touch()
        # `save_total_limit` deletes the oldest folders, so the mark must not change a folder's age.
        os.utime(folder, ns=(times.st_atime_ns, times.st_mtime_ns))


def mark_current(run: Path) -> None:
    (run / REPLACED_MARK).unlink(missing_ok=True)


def has_whole_state(folder: Path) -> bool:
    try:
        return "global_step" in json.loads((folder / STATE_FILE).read_text())
    except (OSError, ValueError):
        return False


def _fault_on_any_rank(folder: Path) -> str | None:
    own_fault = next(_faults(folder), None)
    for fault in gather([own_fault]):
        if fault:
            return fault
    return None


def _faults(folder: Path) -> Iterator[str]:
    """The files are checked too, since a crash of the machine or a broken copy can spoil a finished save."""
    if not folder.is_dir():
        yield "there is no such folder" + (f" on rank {rank()}" if rank() else "")
    if not has_whole_state(folder):
        yield f"it is half-written, with no whole {STATE_FILE}"
    if not holds(folder, _WEIGHTS):
        yield "it is half-written, with no weights"
    has_optimiser = holds(folder, _OPTIMISER)
    # A whole checkpoint has both, or with `save_only_model` neither.
    if has_optimiser != holds(folder, _RANDOM_STATE):
        yield f"it is half-written, with no {'random' if has_optimiser else 'optimiser'} state"
    if (folder / "optimizer.pt").exists() and not (folder / "scheduler.pt").exists():
        yield "it is half-written, with no scheduler.pt"
    for file in sorted(folder.rglob("*")):
        if not _is_whole(file):
            yield f"it is half-written, and {file.relative_to(folder)} is cut short"


def _is_whole(file: Path) -> bool:
    if file.suffix == ".safetensors":
        try:
            with safe_open(file, "pt"):
                return True
        except (SafetensorError, OSError):
            return False
    # torch saves a zip archive, whose directory comes last.
    if file.is_file() and any(map(file.match, _SAVED_BY_TORCH)):
        return zipfile.is_zipfile(file)
    return True
