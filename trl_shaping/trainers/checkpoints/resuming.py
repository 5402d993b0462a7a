"""What a GRPO run needs, beyond transformers' checkpoint, to carry on as if it had not stopped."""

import json
import math
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from trl import GRPOConfig

from ..._utils.errors import InputError
from ..._utils.files import write_text_atomically
from ..._utils.tagged_json import from_tagged, to_tagged
from ...methods.engine.stack import MethodStack
from ...runs.folder import STATE_FILE
from ...runs.versions import require_readable

FORMAT_VERSION = 1
UNLOGGED_FILE = "unlogged_metrics.json"
SHAPING_STATE_VERSION = 1
SHAPING_STATE_FILE = "shaping_state.json"


@dataclass
class ResumePoint:
    """Where a run starts.

    Attributes:
        epochs: transformers' count. In a stream, its fraction is the steps of the current pass over `planned_steps`.
        unlogged: The loss and the metrics of the steps between the last log and the checkpoint.
        batches_drawn: How many batches of prompts dynamic sampling has drawn, or None if the run did not use it.
    """

    steps_done: int = 0
    epochs: float = 0
    planned_steps: int = 0
    unlogged: dict[str, Any] | None = None
    method_states: dict[str, Any] = field(default_factory=dict)
    batches_drawn: int | None = None

    @classmethod
    def read(cls, checkpoint: Path) -> Self:
        state = json.loads((checkpoint / STATE_FILE).read_text())
        shaping = _read_versioned(checkpoint / SHAPING_STATE_FILE, SHAPING_STATE_VERSION) or {}
        return cls(
            steps_done=state["global_step"],
            epochs=state["epoch"] or 0,
            planned_steps=state["max_steps"],
            unlogged=_read_versioned(checkpoint / UNLOGGED_FILE, FORMAT_VERSION),
            method_states={name: from_tagged(state) for name, state in shaping.get("methods", {}).items()},
            batches_drawn=shaping.get("batches_drawn"),
        )

    def place_in_stream(self, accumulation_steps: int) -> dict[str, int]:
        """Arguments for transformers' `_run_epoch`, which takes a stream to be in its first pass still."""
        passes = max(math.ceil(self.epochs) - 1, 0)
        micro_batches = round((self.epochs - passes) * self.planned_steps * accumulation_steps)
        return {"epochs_trained": passes, "steps_trained_in_current_epoch": micro_batches}

    def feed_position(self, args: GRPOConfig) -> int:
        """The batches of prompts to pass over. Before dynamic sampling was switched on, each generation drew one."""
        micro_batches = self.steps_done * args.gradient_accumulation_steps
        generations = micro_batches // (args.steps_per_generation * args.num_iterations)
        if args.ignore_data_skip:
            return 0
        return self.batches_drawn or generations

    def restore(self, stack: MethodStack) -> None:
        # State that cannot be saved should fail now, and not at the first checkpoint.
        _tagged_states(stack)
        if self.steps_done and (missing := stack.stateful.keys() - self.method_states.keys()):
            warnings.warn(
                f"The checkpoint has no state for {', '.join(sorted(missing))}, which starts afresh.", stacklevel=3
            )
        stack.load_state_dict(self.method_states)


def save_shaping_state(checkpoint: Path, stack: MethodStack, batches_drawn: int | None) -> None:
    state = {"format_version": SHAPING_STATE_VERSION, "batches_drawn": batches_drawn, "methods": _tagged_states(stack)}
    write_text_atomically(checkpoint / SHAPING_STATE_FILE, json.dumps(state))


def save_unlogged(checkpoint: Path, last_logged: int, loss: float, metrics: Mapping[str, list[float]]) -> None:
    unlogged = {"format_version": FORMAT_VERSION, "last_logged": last_logged, "loss": loss, "metrics": metrics}
    write_text_atomically(checkpoint / UNLOGGED_FILE, json.dumps(unlogged))


def _tagged_states(stack: MethodStack) -> dict[str, Any]:
    states = {}
    for name, state in stack.state_dict().items():
        try:
            states[name] = to_tagged(state)
        except TypeError as error:
            raise InputError(
                f"In {name}.state_dict(), {error}. Use numbers, strings, tensors, arrays and Python's containers."
            ) from error
    return states


def _read_versioned(file: Path, newest: int) -> dict[str, Any] | None:
    if not file.exists():
        return None
    try:
        content: dict[str, Any] = json.loads(file.read_text())
    except ValueError as error:
        raise InputError(f"'{file}' is damaged: {error}. Resume from an earlier checkpoint.") from error
    require_readable(file, content.get("format_version"), newest)
    return content
