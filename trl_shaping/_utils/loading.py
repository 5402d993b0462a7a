"""Loading a helper model, such as an embedder or a reward model, beside a policy that is being trained."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from .errors import InputError, require_known

_DTYPES: dict[str, str | torch.dtype] = {
    "auto": "auto",
    "float32": torch.float32,
    "bfloat16": torch.bfloat16,
    "float16": torch.float16,
}
_LOAD_ON_RANK_0_ONLY = "FSDP_CPU_RAM_EFFICIENT_LOADING"


def as_dtype(dtype: str | torch.dtype) -> str | torch.dtype:
    if isinstance(dtype, torch.dtype):
        return dtype
    require_known("dtype", dtype, _DTYPES)
    return _DTYPES[dtype]


def as_device(device: str | torch.device | None) -> torch.device | None:
    try:
        return None if device is None else torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise InputError(f"Unknown device '{device}'. Give one such as 'cpu', 'cuda' or 'cuda:7'.") from error


@contextmanager
def apart_from_training() -> Iterator[None]:
    """Load a model whole on every rank, without shifting the run's random numbers.

    transformers applies the policy's sharding to every model that it loads: ZeRO-3 splits the weights, and FSDP's
    RAM-efficient loading leaves them empty on all ranks but the first.
    """
    from transformers.integrations import deepspeed

    with ExitStack() as restore, torch.random.fork_rng(devices=[]):
        if deepspeed.is_deepspeed_zero3_enabled():
            restore.callback(deepspeed.set_hf_deepspeed_config, deepspeed._hf_deepspeed_config_weak_ref())
            deepspeed.unset_hf_deepspeed_config()
        if _LOAD_ON_RANK_0_ONLY in os.environ:
            restore.callback(os.environ.__setitem__, _LOAD_ON_RANK_0_ONLY, os.environ.pop(_LOAD_ON_RANK_0_ONLY))
        yield
