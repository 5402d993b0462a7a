"""What a pass needs to know of the accelerator."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor


@contextmanager
def without_cudnn_attention() -> Iterator[None]:
    """Turns cuDNN's attention off, for shapes that change at every pass.

    On an H100 sdpa goes to cuDNN, which takes a second to plan each shape.
    """
    was_enabled = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(was_enabled)


def sent_to(device: torch.device | str, values: np.ndarray) -> Tensor:
    """Copies an array to the device, without waiting for the device to finish its work."""
    return torch.from_numpy(values).to(device, non_blocking=True)


def fetched(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Copies tensors of whole numbers to the host as int64. They go together, so the host waits only once."""
    flat = torch.cat([tensor.long().flatten() for tensor in tensors]).cpu()
    parts = flat.split([tensor.numel() for tensor in tensors])
    return [part.view(tensor.shape) for part, tensor in zip(parts, tensors, strict=True)]


def on_host(values: object) -> Any:
    """Moves every tensor inside to the CPU. Another rank would otherwise unpickle it onto the sender's device."""
    from accelerate.utils import recursively_apply

    return recursively_apply(lambda tensor: tensor.cpu(), values)


@contextmanager
def seeded(device: torch.device, seed: int) -> Iterator[None]:
    """Seeds this device's random numbers alone, and afterwards puts its generator back."""
    if device.type == "cpu":
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            yield
        return
    with torch.random.fork_rng([device], device_type=device.type):
        torch.get_device_module(device).set_rng_state(torch.Generator(device).manual_seed(seed).get_state(), device)
        yield
