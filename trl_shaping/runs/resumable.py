"""Whole checkpoints and a run's record for all our trainers."""

from os import PathLike
from pathlib import Path

from transformers import PreTrainedModel, Trainer
from transformers.trainer_utils import TrainOutput

from .._utils.files import writing_in
from .._utils.secrets import hidden_in_pickles
from .checkpoints import checkpoint_to_resume, mark_unfinished
from .locks import training_lock
from .record import RunRecord


class ResumableTrainer(Trainer):
    def __init__(self, *args: object, **kwargs: object) -> None:
        super().__init__(*args, **kwargs)
        self._record = RunRecord(type(self).__name__, self.callback_handler.callbacks)
        self.add_callback(self._record)

    def train(
        self, resume_from_checkpoint: str | PathLike[str] | bool | None = None, *args: object, **kwargs: object
    ) -> TrainOutput:
        with training_lock(run := Path(self.args.output_dir)):
            checkpoint = checkpoint_to_resume(resume_from_checkpoint, run)
            self._record.resumed_from = checkpoint
            self._start_from(checkpoint)
            return super().train(checkpoint and str(checkpoint), *args, **kwargs)

    def _start_from(self, checkpoint: Path | None) -> None:
        """A subclass restores its own state here, before each run of training."""

    def _save_own_state(self, checkpoint: Path) -> None:
        """A subclass saves its own state here. It is called on the ranks that save."""

    def _run_epoch(self, *args: object, **kwargs: object) -> None:
        # transformers would take one more step in a run that is resumed at its last.
        if self.state.global_step >= self.state.max_steps:
            self.control.should_training_stop = True
            return
        super()._run_epoch(*args, **kwargs)

    def _save_checkpoint(self, model: PreTrainedModel, trial: object) -> None:
        if self.args.should_save:
            checkpoint = Path(self._get_output_dir(trial=trial)) / f"checkpoint-{self.state.global_step}"
            mark_unfinished(checkpoint)
            self._save_own_state(checkpoint)
        self.accelerator.wait_for_everyone()
        with writing_in(Path(self.args.output_dir)), hidden_in_pickles(self.args):
            super()._save_checkpoint(model, trial)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        with hidden_in_pickles(self.args):
            super().save_model(output_dir, _internal_call)

    def _save_rng_state(self, output_dir: str) -> None:
        super()._save_rng_state(output_dir)
        # The file that marks the checkpoint as whole comes next, so every rank must have saved by then.
        self.accelerator.wait_for_everyone()
