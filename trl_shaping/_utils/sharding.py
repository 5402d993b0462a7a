"""Putting an FSDP2 model's weights back into their shards."""

from torch.distributed.fsdp import FSDPModule
from torch.nn import Module


def reshard(model: Module) -> None:
    """After a forward pass with no backward pass, FSDP2 leaves the outermost weights whole."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()
