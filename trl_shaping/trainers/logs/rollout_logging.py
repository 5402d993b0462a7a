"""`log_rollouts`: when a trainer's rollouts are saved, and what the log says of its run."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from statistics import fmean

import pyarrow as pa
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from trl import GRPOConfig

from ..._utils.ranks import rank
from ...methods.engine.stack import MethodStack
from ...methods.registry import describe
from ...rollouts.groups import Shaped
from ...rollouts.log import LogHeader, LogWriter, keep_off_the_hub
from ...rollouts.log_table import has_maths_answers, log_table, share_for_log
from ...rollouts.record import Sampled
from ...rollouts.scoring import Scoring
from ..configs import shaping_setting


class RolloutLogger(TrainerCallback):
    """Saves what it is given at each `flush`, with one file for each step."""

    def __init__(self, args: GRPOConfig, stack: MethodStack, top_k: int | None) -> None:
        self._args = args
        self._stack = stack
        self._top_k = top_k
        self._writer: LogWriter | None = None
        self.unwritten: list[tuple[int, LogHeader, pa.Table]] = []
        self.resumed_from: Path | None = None

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        if state.is_world_process_zero:
            self.start(state.global_step)

    def start(self, step: int) -> None:
        args = self._args
        run = Path(args.output_dir)
        is_same_run = self.resumed_from is not None and self.resumed_from.resolve().parent == run.resolve()
        self.unwritten = []
        self._writer = LogWriter(run, step if is_same_run else 0)
        if args.push_to_hub and shaping_setting(args, "log_rollouts"):
            keep_off_the_hub(run)

    def is_due(self, step: int, steps_a_batch: int = 1) -> bool:
        """Whether a batch that is generated at this step is the first in its logging interval."""
        is_first = step % shaping_setting(self._args, "log_rollouts_steps") < steps_a_batch
        return bool(shaping_setting(self._args, "log_rollouts") and is_first)

    def add(self, sampled: Sampled, shaped: Shaped, scoring: Scoring, is_replayable: bool, is_async: bool) -> None:
        """Every rank must call this. `is_replayable` says that the methods alone explain the advantages."""
        share_for_log(sampled)
        if rank() != 0:
            return
        stack = self._stack
        groups = sampled.groups
        embedder = stack.embedding_model
        header = LogHeader(
            group_size=groups.rewards.size(1),
            trained_groups=len(sampled.trained),
            total_steps=groups.total_steps,
            logged_every=shaping_setting(self._args, "log_rollouts_steps"),
            weights=scoring.weights,
            roles=scoring.roles,
            correctness=scoring.correctness,
            scale_rewards=scoring.scale_rewards,
            normalizes=scoring.normalizes,
            methods=[describe(entry.method, entry.sources) for entry in stack.entries] if is_replayable else None,
            token_method=stack.token_method.name if stack.token_method else None,
            top_k=self._top_k,
            embedding_model=embedder if isinstance(embedder, str | None) else f"<{type(embedder).__name__}>",
            answers_are_maths=has_maths_answers(sampled),
            metrics=groups.metrics,
            shaped_one_at_a_time=is_async,
        )
        length_limit = self._args.max_completion_length or math.inf
        table = log_table(sampled, shaped, scoring, length_limit, reads_turns="turns" in stack.needs)
        self.unwritten.append((groups.step, header, table))

    def flush(self) -> None:
        unwritten = self.unwritten
        self.unwritten = []
        for step in dict.fromkeys(step for step, _, _ in unwritten):
            # There is no writer yet if the user generates by hand, with no training under way.
            if self._writer is None:
                self._writer = LogWriter(Path(self._args.output_dir), step)
            headers = [header for at, header, _ in unwritten if at == step]
            table = pa.concat_tables([table for at, _, table in unwritten if at == step], promote_options="default")
            self._writer.write(step, _joined(headers), table)


def _joined(headers: Sequence[LogHeader]) -> LogHeader:
    """The header of one file for several batches, all of whose groups were trained on unless there is only one."""
    metrics = {}
    for name in dict.fromkeys(chain(*(header.metrics for header in headers))):
        metrics[name] = fmean(header.metrics[name] for header in headers if name in header.metrics)
    return replace(
        headers[0],
        trained_groups=sum(header.trained_groups or 0 for header in headers),
        answers_are_maths=any(header.answers_are_maths for header in headers),
        metrics=metrics,
    )
