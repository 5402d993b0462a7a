"""Gathering a sharded model's weights, and putting them back into their shards."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from torch import Tensor
from torch.distributed.fsdp import FSDPModule
from torch.nn import Module


def reshard(model: Module) -> None:
    """After a forward pass with no backward pass, FSDP2 leaves the outermost weights whole."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()


@contextmanager
def gathered_from_zero3(weights: Iterable[Tensor]) -> Iterator[None]:
    """Under ZeRO-3 a weight is an empty placeholder. Meanwhile it is whole, and what the first rank writes is kept."""
    placeholders = [weight for weight in weights if hasattr(weight, "ds_id")]
    if not placeholders:
        yield
        return
    from deepspeed import zero

    with zero.GatheredParameters(placeholders, modifier_rank=0):
        yield
