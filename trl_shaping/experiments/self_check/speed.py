"""The time and the memory of training steps, on a real architecture with random weights."""

import ctypes
import gc
import re
import time
from contextlib import suppress
from pathlib import Path

import torch
from tqdm.auto import tqdm
from transformers import AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel, TrainerCallback
from trl import GRPOConfig

from ..._utils.loading import apart_from_training
from ..._utils.ranks import rank


def random_model(config: PreTrainedConfig, args: GRPOConfig) -> PreTrainedModel:
    """The same weights at each call, in bfloat16 if `args` computes in it."""
    with apart_from_training(), torch.device(args.device):
        torch.manual_seed(0)
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16 if args.bf16 else torch.float32)


class StepCosts(TrainerCallback):
    """Each step's seconds, and its peak memory in bytes. It shows a progress bar with this name."""

    def __init__(self, name: str, steps: int) -> None:
        self._bar = tqdm(desc=name, total=steps, unit="step", disable=rank() != 0, leave=False)
        self.seconds: list[float] = []
        self.memory: list[float] = []

    def on_step_begin(self, *args: object, **kwargs: object) -> None:
        reset_peak_memory()
        self._start = finished_time()

    def on_step_end(self, *args: object, **kwargs: object) -> None:
        self.seconds.append(finished_time() - self._start)
        self.memory.append(peak_memory())
        self._bar.update()

    def on_train_end(self, *args: object, **kwargs: object) -> None:
        self._bar.close()


def finished_time() -> float:
    """The time once the device has done its queued work."""
    if torch.accelerator.is_available():
        torch.accelerator.synchronize()
    return time.perf_counter()


def reset_peak_memory() -> None:
    gc.collect()
    if torch.accelerator.is_available():
        torch.accelerator.reset_peak_memory_stats()
    # On Linux, these return freed memory to the system and reset the peak. Other systems lack them.
    with suppress(OSError, AttributeError):
        ctypes.CDLL("libc.so.6").malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")


def peak_memory() -> float:
    """In bytes: the device's allocated memory if it is in use, or else on Linux the process's resident memory."""
    if torch.accelerator.is_available() and torch.accelerator.max_memory_allocated():
        return float(torch.accelerator.max_memory_allocated())
    status = Path("/proc/self/status")
    if not status.exists():
        return float("nan")
    kilobytes = re.search(r"VmHWM:\s*(\d+)", status.read_text())
    return 1024.0 * int(kilobytes[1]) if kilobytes else float("nan")
