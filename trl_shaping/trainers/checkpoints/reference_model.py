"""The reference model in a checkpoint. With `sync_ref_model` it follows the policy, and TRL does not save it."""

import warnings
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path

import torch
from torch import Tensor
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.distributed.tensor import DTensor, distribute_tensor
from transformers import PreTrainedModel

from ..._utils.errors import InputError
from ..._utils.files import atomic_write
from ..._utils.sharding import gathered_from_zero3
from ...runs.checkpoints import REFERENCE_FILE
from ...runs.versions import require_readable

FORMAT_VERSION = 1


def save_reference(model: PreTrainedModel, checkpoint: Path, should_save: bool) -> None:
    """Saves whole tensors, so that any number of ranks can resume. Every rank must call this."""
    weights = []
    for weight in _gathered(model):
        whole = weight.full_tensor() if isinstance(weight, DTensor) else weight
        if should_save:
            weights.append(whole.detach().to("cpu", copy=True))
    if should_save:
        with atomic_write(checkpoint / REFERENCE_FILE) as file:
            torch.save({"format_version": FORMAT_VERSION, "weights": weights}, file)


def load_reference(model: PreTrainedModel, checkpoint: Path) -> None:
    """Every rank must call this."""
    file = checkpoint / REFERENCE_FILE
    if not file.exists():
        warnings.warn(
            "The checkpoint has no reference model, so with sync_ref_model it starts again from the base model.",
            stacklevel=3,
        )
        return
    stored = torch.load(file, mmap=True, weights_only=True)
    require_readable(file, stored.get("format_version"), FORMAT_VERSION)
    saved = iter(stored["weights"])
    for weight in _gathered(model):
        whole = next(saved, None)
        if whole is None or whole.shape != weight.shape:
            raise InputError(f"'{file}' holds the weights of another model.")
        if isinstance(weight, DTensor):
            whole = distribute_tensor(whole, weight.device_mesh, weight.placements)
        weight.detach().copy_(whole)


def _gathered(model: PreTrainedModel) -> Iterator[Tensor]:
    """Each weight, in the order in which TRL syncs them: whole, or as FSDP2's DTensor. Changes to it are kept."""
    if isinstance(model, FSDPModule):
        # After a forward pass, FSDP may still hold gathered copies of the weights.
        model.reshard()
    is_fsdp1 = isinstance(model, FullyShardedDataParallel)
    with FullyShardedDataParallel.summon_full_params(model) if is_fsdp1 else nullcontext():
        for weight in model.parameters():
            with gathered_from_zero3([weight]):
                yield weight
