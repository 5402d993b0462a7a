"""`log_rollouts`: each training rollout with what the methods made of it."""

import json
import math
from collections.abc import Hashable
from pathlib import Path
from typing import Any

import pyarrow as pa
import torch
from torch import Tensor

from .._checkpoints import STATE_FILE
from .._names import numbered
from .._ranks import gather
from .._rollout_log import FOLDER, REWARD_PREFIX, keep_off_the_hub, rewind, write_batch
from .._run_record import RecordsRun
from ..answers.golds import gold_as_text
from ..answers.identity import AnswerReader, MathAnswer, answer_as_text
from ..answers.transcript import prompt_as_text
from ..functional import grpo_advantages
from ..methods import Groups
from ..methods.described import describe
from .base import TrainerPart
from .rollouts import Batch


class LogsRollouts(RecordsRun, TrainerPart):
    _read_answer: AnswerReader
    _last_logged = (-1, 0)  # the step, and how many batches it has had

    def _run_details(self) -> dict[str, Any]:
        rewards = dict(zip(numbered(self.reward_func_names), self.reward_weights.tolist(), strict=True))
        return {"methods": list(map(describe, self._stack.methods)), "reward_weights": rewards}

    def _before_training(self, checkpoint: Path | None) -> None:
        self.accelerator.wait_for_everyone()  # so that no rank takes these files for an older run's
        super()._before_training(checkpoint)
        self._last_logged = (-1, 0)
        if not self.is_world_process_zero():
            return
        run, step = Path(self.args.output_dir), 0
        if checkpoint is not None and checkpoint.resolve().parent == run.resolve():  # or any log here is another run's
            step = json.loads((checkpoint / STATE_FILE).read_text())["global_step"]
        rewind(run / FOLDER, step)
        if self.args.push_to_hub and self._setting("log_rollouts"):
            keep_off_the_hub(run)

    @property
    def _logs_this_batch(self) -> bool:
        """The first batch that is generated in each interval."""
        args = self.args
        steps_a_batch = math.ceil(args.steps_per_generation * args.num_iterations / args.gradient_accumulation_steps)
        is_due = self.state.global_step % self._setting("log_rollouts_steps") < steps_a_batch
        return bool(self._setting("log_rollouts") and self.model.training and is_due)

    def _log_rollouts(
        self, batch: Batch, groups: Groups, shaped: Tensor, advantages: Tensor, is_replayable: bool
    ) -> None:
        """Every rank must call this. `groups` has the rewards before shaping."""
        own_rows = zip(batch.prompts, batch.texts, batch.golds, batch.rollouts, strict=True)
        rows = gather([self._logged_row(prompt, text, gold, sum(r.generated)) for prompt, text, gold, r in own_rows])
        if not self.is_world_process_zero():
            return
        assert batch.per_function is not None
        assert batch.wanted is not None
        prompts, texts, answers, golds, lengths = zip(*rows, strict=True)
        step, (count, size) = groups.step, groups.rewards.shape
        number = self._last_logged[1] if self._last_logged[0] == step else 0
        self._last_logged = (step, number + 1)
        is_unwanted = (~batch.wanted).repeat_interleave(size).numpy()

        columns = {
            "step": pa.array([step] * len(rows)),
            "group": pa.array(number * count + row // size for row in range(len(rows))),
            "prompt": _texts(prompts),
            "completion": _texts(texts),
            "answer": _texts(map(answer_as_text, answers)),
            "gold": _texts(golds),
            **{
                REWARD_PREFIX + name: _numbers(values)
                for name, values in zip(numbered(self.reward_func_names), batch.per_function.T, strict=True)
            },
            "reward": _numbers(groups.rewards),
            "length": pa.array(lengths),
            "uncertainty": _numbers(groups.uncertainty, len(rows)),
            "shaped_reward": _numbers(shaped),
            "plain_advantage": _numbers(grpo_advantages(groups.rewards, groups.scale_rewards)),
            "advantage": _numbers(advantages),
        }
        if groups.answer_ids is not None:
            columns["answer_id"] = pa.array(groups.answer_ids.flatten().numpy(), mask=is_unwanted)
        if groups.embeddings is not None:
            wide = groups.embeddings.double()
            products = (wide @ wide.mT).flatten(0, 1).tolist()
            columns["embedding_products"] = pa.array(products, pa.list_(pa.float64()), mask=is_unwanted)
        columns |= {name: _numbers(values) for name, values in groups.columns.items() if name not in columns}
        source = self._stack.embedding_model
        notes = {
            "group_size": size,
            "total_steps": groups.total_steps,
            "scale_rewards": groups.scale_rewards,
            "methods": list(map(describe, self._stack.methods)) if is_replayable else None,
            "top_k": self._top_k,
            "embedding_model": source if isinstance(source, str | None) else f"<{type(source).__name__}>",
            "answers_are_maths": any(isinstance(answer, MathAnswer) for answer in answers),
            "metrics": groups.metrics,
        }
        write_batch(Path(self.args.output_dir) / FOLDER, step, number, columns, notes)

    def _logged_row(self, prompt: Any, text: str, gold: Any, length: int) -> tuple[str, str, Hashable, str | None, int]:
        answer = self._read_answer(text, gold).answer
        return prompt_as_text(prompt), text, answer, None if gold is None else gold_as_text(gold), length


def _texts(values: Any) -> pa.Array:
    """Parquet holds UTF-8, which has no half characters."""
    return pa.array([value and value.encode(errors="replace").decode() for value in values], pa.string())


def _numbers(values: Tensor | None, count: int = 0) -> pa.Array:
    """With null for NaN."""
    values = torch.full((count,), torch.nan) if values is None else values
    return pa.array(values.detach().float().flatten().contiguous().numpy(), from_pandas=True)
