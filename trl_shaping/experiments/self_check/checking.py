"""The `check` job."""

import logging
import os
import platform
import tempfile
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import pandas as pd
import torch
import transformers
from accelerate import PartialState
from tqdm.auto import tqdm
from transformers.utils import is_flash_attn_2_available, is_flash_attn_3_available
from trl.import_utils import is_vllm_available

from ..._utils.errors import InputError, require_positive
from ..._utils.ranks import gather, rank, world_size
from ..._utils.settings import Config, load_settings, setting
from ...runs.record import package_versions
from .check_model import save_check_model
from .trials import Error, Trials

logger = logging.getLogger(__name__)

PASS = "pass"
FAIL = "fail"
NOT_AVAILABLE = "not available"
# A trial is a function that measures errors, or the reason why its check cannot run here.
Trial = Callable[[], list[Error]] | str
_FLASH_KERNELS = {"flash_attention_2": is_flash_attn_2_available, "flash_attention_3": is_flash_attn_3_available}
_SECONDS_FOR_OTHER_RANKS = 60
_SMALL_ENGINE = {"vllm_mode": "colocate", "vllm_gpu_memory_utilization": 0.1, "vllm_max_model_length": 128}


@dataclass
class CheckArguments:
    use_cpu: bool | None = setting(None, "Run on the CPU. By default only if there is no accelerator.")
    use_vllm: bool = setting(True, "Check vLLM, if it is installed.")
    model: str | None = setting(None, "Also time this model's architecture against stock TRL. Only its config is read.")
    max_completion_length: int = setting(1024, "The longest completion of the timed steps, in tokens.")
    max_steps: int = setting(4, "How many steps each trainer makes with that model. The first is not timed.")

    def __post_init__(self) -> None:
        require_positive(int, max_completion_length=self.max_completion_length, max_steps=self.max_steps)
        if self.max_steps < 2:
            raise InputError("max_steps must be at least 2, because the first step is not timed.")


SETTINGS = (CheckArguments,)


def check(config: Config = None, **keys: object) -> pd.DataFrame:
    """Train a tiny model on this machine, and compare the result with a plain recomputation and with stock TRL.

    Under `accelerate launch` it uses the launcher's ranks, precision and sharding. It downloads no weights
    and no kernels.

    Args:
        config: A YAML file, or a mapping of keys.
        **keys: `use_cpu=True` leaves out the accelerators, and `use_vllm=False` leaves out vLLM. `model` names
            a model whose architecture is timed against stock TRL, with random weights.

    Returns:
        A row for each check, with `check`, `result` ("pass", "fail" or "not available") and `detail`.
        `attrs["machine"]` has the devices, the precision, the sharding and the packages' versions.
    """
    (args,) = load_settings(SETTINGS, config, keys)
    architecture = _architecture(args.model) if args.model else None
    use_cpu = not torch.accelerator.is_available() if args.use_cpu is None else args.use_cpu
    has_cuda = torch.cuda.is_available() and not use_cpu
    # With no launcher, the precision is TRL's default where the device has it.
    default_precision = "bf16" if has_cuda and torch.cuda.is_bf16_supported() else "no"
    precision = os.environ.get("ACCELERATE_MIXED_PRECISION") or default_precision
    settings = {"use_cpu": use_cpu, "bf16": precision == "bf16", "fp16": precision == "fp16"}
    # Loading and saving a tiny model take no time, so their bars would only be noise.
    transformers.logging.disable_progress_bar()
    # On CUDA, transformers would otherwise fetch kernels from the Hub.
    no_downloads = patch.dict(os.environ, USE_HUB_KERNELS="NO")
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(), no_downloads:
        warnings.filterwarnings("ignore", "You are using 'rollout_func'")
        trials = Trials(save_check_model(Path(folder)), Path(folder), settings, precision != "no")
        # Building a config joins this process to the other ranks.
        started = trials.config()
        rows = _verdicts(_planned(trials, has_cuda, args, architecture))
    table = pd.DataFrame(rows, columns=["check", "result", "detail"])
    table.attrs["machine"] = {
        "device": torch.cuda.get_device_name() if has_cuda else f"{started.device.type} ({platform.machine()})",
        "ranks": world_size(),
        "sharding": _sharding(started),
        "precision": "float32" if precision == "no" else precision,
        **package_versions(),
    }
    table.attrs["is_main_process"] = PartialState().is_main_process
    return table


def _sharding(args: transformers.TrainingArguments) -> str:
    if os.environ.get("ACCELERATE_USE_FSDP") == "true":
        return f"FSDP{os.environ.get('FSDP_VERSION', '')}"
    if args.deepspeed_plugin:
        return f"ZeRO-{args.deepspeed_plugin.zero_stage}"
    return "DDP" if world_size() > 1 else "none"


def _architecture(model: str) -> transformers.PreTrainedConfig:
    try:
        return transformers.AutoConfig.from_pretrained(model)
    except (OSError, ValueError) as error:
        raise InputError(f"The config of the model '{model}' cannot be read: {error}") from error


def _planned(
    trials: Trials, has_cuda: bool, args: CheckArguments, architecture: transformers.PreTrainedConfig | None
) -> dict[str, Trial]:
    """The trial of each check, by the check's name."""
    planned: dict[str, Trial] = {"advantages, with transformers": trials.advantages}
    for kernel in ("sdpa", "eager"):
        planned[f"update, with {kernel}"] = partial(trials.update, kernel)
    for kernel, is_installed in _FLASH_KERNELS.items():
        name = f"update, with {kernel}"
        if not (has_cuda and trials.is_half_precision):
            planned[name] = "it needs a GPU and half precision"
        elif not is_installed():
            planned[name] = "it is not installed"
        else:
            planned[name] = partial(trials.update, kernel)
    if architecture:
        planned[f"update, with {args.model}"] = partial(
            trials.speed, architecture, args.max_steps, args.max_completion_length
        )

    # vLLM comes last, since it never gives its memory back.
    name = "advantages, with vLLM"
    if not args.use_vllm:
        planned[name] = "use_vllm is false"
    elif not is_vllm_available():
        planned[name] = "it is not installed"
    else:
        planned[name] = partial(trials.advantages, use_vllm=True, **_SMALL_ENGINE)
    return planned


def _verdicts(planned: dict[str, Trial]) -> list[tuple[str, str, str]]:
    rows = []
    for name, trial in tqdm(planned.items(), "Checking", unit="check", disable=rank() != 0, leave=False):
        own = _verdict(trial)
        if world_size() > 1:
            _wait_for_all_ranks(name, own)
        verdicts = gather([own])
        # A check fails if it fails on any rank.
        failures = [verdict for verdict in verdicts if verdict[0] == FAIL]
        result, detail = (failures or verdicts)[0]
        rows.append((name, result, detail))
    return rows


def _wait_for_all_ranks(name: str, verdict: tuple[str, str]) -> None:
    """After a crash the other ranks may still be in a collective of training, so this goes through the ranks' store."""
    group: Any = torch.distributed.group.WORLD
    store = group.get_group_store()
    number = store.add(f"check/trials of rank {rank()}", 1)
    store.set(f"check/{number}/{rank()}", "done")
    if verdict[0] != FAIL:
        return
    try:
        keys = [f"check/{number}/{other}" for other in range(world_size())]
        store.wait(keys, timedelta(seconds=_SECONDS_FOR_OTHER_RANKS))
    except RuntimeError:
        # The launcher stops the other ranks when this one ends.
        raise RuntimeError(f"The check '{name}' failed on rank {rank()}, while others went on: {verdict[1]}") from None


def _verdict(trial: Trial) -> tuple[str, str]:
    if isinstance(trial, str):
        return NOT_AVAILABLE, trial
    try:
        errors = trial()
    except Exception as error:
        # A crash is a finding, and the other checks still tell something.
        logger.exception("A check crashed.")
        return FAIL, f"{type(error).__name__}: {error}"
    parts = [f"{error.name} error {error.size:.1e} (limit {error.limit:g})" for error in errors]
    parts.extend(error.remark for error in errors if error.remark)
    passes = all(error.size <= error.limit for error in errors)
    return PASS if passes else FAIL, ", ".join(parts)
