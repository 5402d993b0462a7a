"""What a GRPO run needs, beyond transformers' checkpoint, to carry on as if it had not stopped."""

import json
import warnings
from pathlib import Path
from typing import Any

from transformers import TrainerCallback
from trl import GRPOTrainer

from .._checkpoints import STATE_FILE, ResumesWhole
from .._versions import require_readable
from .contract import LOOP_ATTRIBUTES, require_attributes

FORMAT_VERSION = 1
UNLOGGED_FILE = "unlogged_metrics.json"


class ResumesExactly(ResumesWhole, GRPOTrainer):
    _epochs_done = 0

    def _before_training(self, checkpoint: Path | None) -> None:
        super()._before_training(checkpoint)
        self._epochs_done = 0
        if checkpoint is None:
            return
        self._epochs_done = int(json.loads((checkpoint / STATE_FILE).read_text())["epoch"] or 0)
        if (file := checkpoint / UNLOGGED_FILE).exists():
            unlogged = json.loads(file.read_text())
            require_readable(file, unlogged.get("format_version"), FORMAT_VERSION)
            self.add_callback(_RestoreUnlogged(self, unlogged))
        if self.args.sync_ref_model:
            warnings.warn(
                "TRL does not save the reference model, so with sync_ref_model it starts again from the base model.",
                stacklevel=3,
            )

    def _get_train_sampler(self, dataset: Any = None) -> Any:
        sampler = super()._get_train_sampler(dataset)
        # TRL's sampler draws each epoch's order from one generator, so a resumed run would repeat the first epoch's.
        for _ in range(self._epochs_done):
            next(iter(sampler), None)
        return sampler

    def _save_rng_state(self, output_dir: str) -> None:
        require_attributes(self, LOOP_ATTRIBUTES)
        loss = self.accelerator.gather(self._tr_loss).mean().item()
        if self.args.should_save:
            unlogged = {"last_logged": self._globalstep_last_logged, "loss": loss, "metrics": self._metrics["train"]}
            Path(output_dir).mkdir(parents=True, exist_ok=True)
            (Path(output_dir) / UNLOGGED_FILE).write_text(json.dumps({"format_version": FORMAT_VERSION} | unlogged))
        super()._save_rng_state(output_dir)


class _RestoreUnlogged(TrainerCallback):
    """The next log averages over every step since the last one, also those before the checkpoint."""

    def __init__(self, trainer: Any, unlogged: dict[str, Any]) -> None:
        self._trainer = trainer
        self._unlogged: dict[str, Any] | None = unlogged

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        unlogged, self._unlogged = self._unlogged, None
        if unlogged:
            self._trainer._tr_loss += unlogged["loss"]
            self._trainer._globalstep_last_logged = unlogged["last_logged"]
            self._trainer._metrics["train"].clear()
            self._trainer._metrics["train"].update(unlogged["metrics"])
