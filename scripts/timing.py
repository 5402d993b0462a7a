"""Where a training step's time, memory and tokens go, for benchmark.py."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import Any
from unittest.mock import patch

import torch
from transformers import TrainerCallback
from trl import GRPOTrainer

from trl_shaping import ShapedGRPOTrainer
from trl_shaping._utils.ranks import gather
from trl_shaping.experiments.self_check.speed import finished_time, peak_memory, reset_peak_memory
from trl_shaping.trainers.signals.recorders import StateRecorder, _Recorder
from trl_shaping.trainers.speedups.loss_metrics import StepMetrics
from trl_shaping.trainers.speedups.packing import Packing
from trl_shaping.trainers.speedups.speedups import Speedups

SHAPING = "shaping"
CHECK = "check"
_PHASES = {
    "_generate": "generation",
    "_calculate_rewards": "rewards",
    # This phase has TRL's passes for the reference and the old policy, and its logs.
    "_generate_and_score_completions": "reference",
}
PHASES = (*_PHASES.values(), "update", "optimiser", SHAPING, CHECK)


class Stopwatch:
    """Each moment counts for the innermost phase that is open."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = defaultdict(float)
        self._open = ["update"]
        self._since = time.perf_counter()

    def restart(self) -> dict[str, float]:
        self._count(wait=True)
        seconds = self.seconds
        self.seconds = defaultdict(float)
        return seconds

    def timed(self, phase: str, function: Callable[..., Any], wait: bool = True) -> Callable[..., Any]:
        @wraps(function)
        def timing(*args: Any, **kwargs: Any) -> Any:
            self._count(wait)
            self._open.append(phase)
            try:
                return function(*args, **kwargs)
            finally:
                self._count(wait)
                self._open.pop()

        return timing

    def _count(self, wait: bool) -> None:
        now = finished_time() if wait else time.perf_counter()
        self.seconds[self._open[-1]] += now - self._since
        self._since = now


@contextmanager
def timing_phases() -> Iterator[Stopwatch]:
    """TRL's part of each method counts for its phase, and our overrides and hooks around it for `SHAPING`."""
    watch = Stopwatch()
    with ExitStack() as patches:

        def time_method(owner: type, name: str, phase: str, wait: bool = True) -> None:
            patches.enter_context(patch.object(owner, name, watch.timed(phase, vars(owner)[name], wait)))

        for name, phase in _PHASES.items():
            time_method(ShapedGRPOTrainer, name, SHAPING)
            time_method(GRPOTrainer, name, phase)
        # A patch on the trainer's loss would turn the speed-ups off.
        time_method(Speedups, "arrange", SHAPING)
        time_method(StepMetrics, "correct", SHAPING)
        time_method(Packing, "check", CHECK)
        # Waiting at each token would slow generation.
        time_method(_Recorder, "_after_pass", SHAPING, wait=False)
        time_method(StateRecorder, "_before_head", SHAPING, wait=False)
        yield watch


class Measure(TrainerCallback):
    """Each step's seconds by phase, its memory in bytes, and the tokens of its passes that have a gradient."""

    def __init__(self, watch: Stopwatch) -> None:
        self.watch = watch
        self.steps: list[dict[str, float]] = []
        self._tokens = 0
        self._memory_before = 0.0

    def on_train_begin(self, *args: Any, model: Any, optimizer: Any, **kwargs: Any) -> None:
        # The optimiser's state is allocated now, so that no timed step does it.
        for weight in model.parameters():
            weight.grad = torch.zeros_like(weight)
        optimizer.step()
        optimizer.zero_grad()
        optimizer.step = self.watch.timed("optimiser", optimizer.step)
        model.get_input_embeddings().register_forward_pre_hook(self._count_tokens)

    def _count_tokens(self, module: Any, inputs: Any) -> None:
        self._tokens += inputs[0].numel() * torch.is_grad_enabled()

    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        reset_peak_memory()
        self._tokens = 0
        self._memory_before = peak_memory()
        self.watch.restart()

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        seconds = self.watch.restart()
        tokens = gather([self._tokens])
        peak = peak_memory()
        # A run makes the check only once, so it is no part of a step.
        step = sum(seconds.values()) - seconds[CHECK]
        work = {"tokens": sum(tokens), "busiest": max(tokens) * len(tokens) / max(sum(tokens), 1)}
        self.steps.append({**seconds, **work, "step": step, "memory": peak, "growth": peak - self._memory_before})
