"""One line in the log when a trouble first shows during training."""

import logging
import time
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from ..._utils.errors import printable
from ...rollouts.scoring import Scoring
from ...runs.folder import checkpoints
from ...runs.history import History
from ...symptoms.observed import from_metrics
from ...symptoms.troubles import TROUBLES, judge_troubles
from ..configs import shaping_setting

logger = logging.getLogger(__name__)

_FEWEST_LOGS = 5
# A trouble that often passes by itself is not named in this first share of the run.
_PATIENCE = 1 / 3
# Each check reads every log so far. With quick steps it waits for a few percent more of them, to cost no time.
_GROWTH = 1.05
# A new log is checked at once if the last check is this many seconds old.
_LONGEST_WAIT = 10.0


class DiagnosisCallback(TrainerCallback):
    """Logs a warning when a trouble first shows in the metrics of `GRPOTrainer`, `RLOOTrainer` or one of our trainers.

    It uses the rules of `diagnose`, and needs no rollout log. Our trainers add one themselves.

    Args:
        correctness_reward: The name of the reward that says which rollouts are correct, or a list of such. By default
            it is the one with a word such as "accuracy" or "correctness" in its name.

    Attributes:
        troubles: The names of the troubles that it has warned of, in order.

    Examples:
        >>> GRPOTrainer(model, reward_funcs, args, dataset, callbacks=[DiagnosisCallback()]).train()
    """

    def __init__(self, correctness_reward: str | Sequence[str] | None = None) -> None:
        self.troubles: list[str] = []
        self.correctness_reward = correctness_reward
        self._history = History()
        self._logs = 0
        self._checked_logs = 0
        self._checked_at = 0.0

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        self.troubles = []
        self._history = History()
        # The folder shows which checkpoints there are, so `save_steps` need not be used to guess.
        self._history.settings = vars(args) | {"save_steps": None}
        self._logs = 0
        self._checked_logs = 0
        # A resumed run starts with the logs of its earlier steps.
        for log in state.log_history:
            self._add(log["step"], log)

    def on_log(
        self,
        args: TrainingArguments,
        state: TrainerState,
        control: TrainerControl,
        logs: Mapping[str, object] | None = None,
        **kwargs: object,
    ) -> None:
        if not state.is_world_process_zero or not logs:
            return
        self._add(state.global_step, logs)
        is_due = self._logs >= _GROWTH * self._checked_logs or time.monotonic() > self._checked_at + _LONGEST_WAIT
        if self._logs >= _FEWEST_LOGS and is_due:
            self._check(args, state)

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        if state.is_world_process_zero and self._logs:
            self._check(args, state)

    def _add(self, step: int, logs: Mapping[str, object]) -> None:
        self._history.add(step, logs)
        if "loss" in logs or "reward" in logs:
            self._logs += 1

    def _check(self, args: TrainingArguments, state: TrainerState) -> None:
        self._checked_logs = self._logs
        self._checked_at = time.monotonic()
        history = self._history
        history.checkpoints = sorted(checkpoints(Path(args.output_dir)))
        # TRL logs its rewards in the order of their weights.
        names = history.reward_names
        weights = getattr(args, "reward_weights", None) or [1.0] * len(names)
        known = dict(zip(names, weights, strict=True)) if len(names) == len(weights) else None
        verdicts, _ = judge_troubles(from_metrics(history, known, self.correctness_reward, may_lack_named=True))

        is_early = state.global_step < _PATIENCE * state.max_steps
        for name, verdict in verdicts.items():
            if not verdict.is_found or name in self.troubles or (verdict.is_premature and is_early):
                continue
            self.troubles.append(name)
            remedy = verdict.remedy or f"For what to try, run: trl-shaping diagnose {args.output_dir}"
            line = f"At step {state.global_step}: {TROUBLES[name].title} ({name}). {verdict.evidence} {remedy}"
            logger.warning("%s", printable(line))


def own_diagnosis(args: TrainingArguments, scoring: Scoring, callbacks: Iterable[object]) -> list[DiagnosisCallback]:
    """The callback that one of our trainers adds, unless the user has turned it off or given one."""
    is_given = any(isinstance(callback, DiagnosisCallback) for callback in callbacks)
    if is_given or not shaping_setting(args, "diagnose_while_training"):
        return []
    return [DiagnosisCallback(scoring.correctness.rewards if scoring.correctness else None)]
