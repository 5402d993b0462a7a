"""The methods inside the rollout process of TRL's async trainer, on one group at a time."""

import asyncio
import logging
import math
import pickle
from collections import defaultdict
from dataclasses import dataclass, fields, replace
from itertools import compress, takewhile
from operator import eq
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import torch
from trl.trainer.async_grpo_trainer import AsyncRolloutLoop, RolloutGroup

from ..._utils.errors import InputError
from ..._utils.names import numbered
from ..._utils.patching import replaced
from ...answers.identity import AnswerReader
from ...methods import Groups
from ...methods.engine.pipeline import scored_groups, shape
from ...methods.engine.stack import MethodStack, Shaped
from ...rewards.grouped import score_whole_groups
from ...rewards.inputs import EXACT_TEXT
from ...rewards.wrapping import with_checked_scores
from ...rollouts.scoring import Scoring
from ..checks.source_watch import SourceWatch
from ..configs import shaping_setting
from ..contract import ASYNC_LOOP_ATTRIBUTES, require_attributes
from ..logs.rollout_logging import LogEntry, RolloutLogger
from ..rollouts import GenerationBatch, Round, Sampled, TokenRollout
from ..signals.vllm_entropy import listed_entropy

_GROUPS_A_WRITE = 64


@dataclass(frozen=True, kw_only=True)
class LoopPlan:
    """What the trainer sends to the rollout process.

    Attributes:
        scoring: Without an environment's reward, which has weight 1.
        total_steps: If `counts_prompts`, this and the step count prompts, since TRL does not know the run's steps.
    """

    stack: MethodStack
    read_answer: AnswerReader
    scoring: Scoring
    first_step: int = 0
    resumed_from: Path | None = None
    total_steps: int
    counts_prompts: bool


@dataclass
class _ShapedGroup(RolloutGroup):
    """A group with the results that TRL's hooks ask for. `per_function` is [reward sources, rollouts]."""

    per_function: Any = None
    advantages: Any = None


class ShapedRolloutLoop(AsyncRolloutLoop):
    def __init__(self, *args: Any, pickled_plan: bytes, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        require_attributes(self, ASYNC_LOOP_ATTRIBUTES)
        self._plan: LoopPlan = pickle.loads(pickled_plan)
        self.reward_func_names: list[str] = numbered(self.reward_func_names)
        self.reward_funcs: list[Any] = list(map(with_checked_scores, self.reward_funcs, self.reward_func_names))
        weights = dict.fromkeys(self.reward_func_names, 1.0) | dict(self._plan.scoring.weights)
        self._scoring = replace(self._plan.scoring, weights=weights)
        self._watch_sources = SourceWatch(self._plan.stack, self.reward_funcs, logging.getLogger(__name__).warning)
        self._embedder = self._plan.stack.load_embedder(torch.device("cpu"))
        self._first_version, self._first_prompt = self.model_version, kwargs.get("dataset_start_index", 0)
        self._logger = RolloutLogger(self.config, self._plan.stack, self._plan.read_answer, self._plan.stack.top_k)
        self._logger.resumed_from, self._unwritten = self._plan.resumed_from, list[LogEntry]()
        self._logger.start(self._first_prompt if self._plan.counts_prompts else self._plan.first_step)
        self._trl_logprobs: int = self.num_sampler_logprobs
        self.num_sampler_logprobs: int = max(self._trl_logprobs, self._plan.stack.top_k or 0)

    async def _calculate_rewards(self, group: Any) -> Any:
        return group.per_function

    def compute_advantages(self, group: Any) -> Any:
        return group.advantages

    async def _score_group(self, group: Any) -> list[Any]:
        """TRL's samples for the group, if any rollout has an advantage, and whether or not the rewards differ."""
        batch = self._batch_of(group)
        rewards_by_name = dict(zip(self.reward_func_names, self.reward_funcs, strict=False))
        whole = (rewards_by_name, group.prompts, batch.exact, batch.rows, len(batch.rows))
        batch.metrics = await asyncio.to_thread(score_whole_groups, *whole)
        per_function = await super()._calculate_rewards(
            replace(group, reward_kwargs={**group.reward_kwargs, EXACT_TEXT: batch.exact})
        )
        # In a thread, so that generation does not wait.
        groups, shaped = await asyncio.to_thread(self._shape, group, batch, per_function)
        rewards, advantages = (values[0].double().numpy() for values in (groups.rewards, shaped.advantages))
        self._drop_extra_logprobs(group)
        kept: list[Any] = [
            sequences if is_kept else []
            for sequences, is_kept in zip(group.completions_sequences, shaped.kept[0], strict=True)
        ]
        scored = _ShapedGroup(
            **{declared.name: getattr(group, declared.name) for declared in fields(group)}
            | {"completions_sequences": kept},
            per_function=per_function,
            advantages=advantages,
        )
        samples: list[Any] = await super()._score_group(scored)
        # TRL's async loop would add the rewards without their weights.
        self._rates["reward"][0] += float(np.nansum(rewards) - np.nansum(per_function))
        self._push_metrics(groups.metrics)
        if not advantages.any():
            return []
        samples = samples or await self._samples_of_level_group(scored)
        for sample, reward in zip(samples, np.repeat(rewards, list(map(len, kept))).tolist(), strict=True):
            sample.metrics |= {"reward_trained": reward, "reward_group_std": float(np.nanstd(rewards))}
        return samples

    async def _samples_of_level_group(self, scored: _ShapedGroup) -> list[Any]:
        """TRL makes no samples of a group with equal rewards. Here it sees unequal ones, and logs nothing of them."""
        unequal = np.broadcast_to(np.arange(len(scored.advantages), dtype=float), scored.per_function.shape)
        # Safe to swap: _score_group awaits nothing here, so no other task can see it.
        with replaced(self, _rates=defaultdict(lambda: [0.0, 0.0])):
            samples: list[Any] = await super()._score_group(replace(scored, per_function=unequal))
        for sample in samples:
            sample.metrics.clear()
        return samples

    def _batch_of(self, group: Any) -> GenerationBatch:
        row, step = {name: values[0] for name, values in group.reward_kwargs.items()}, self._step_of(group)
        column = shaping_setting(self.config, "source_column")
        for_log = {
            signal for signal, is_logged in {"turns": self._is_logged(step), "lengths": column}.items() if is_logged
        }
        batch = GenerationBatch(self._plan.stack.needs_at(step, self._plan.total_steps) | for_log, source_column=column)
        batch.rows = [row | {"prompt": prompt} for prompt in group.prompts]
        batch.rollouts = list(map(_as_rollout, group.completions_sequences, group.completions_ids))
        batch.read_rows(batch.rows, group.completions, self.tokenizer, self.eos_token_ids)
        return batch

    def _shape(self, group: Any, batch: GenerationBatch, per_function: Any) -> tuple[Groups, Shaped]:
        stack, sequences = self._plan.stack, group.completions_sequences
        logprobs = [_generated(rollout, "old_log_probs") for rollout in sequences]
        batch.loss_lengths, batch.logprobs = list(map(len, logprobs)), [fmean(values or [0]) for values in logprobs]
        local = batch.local_rollouts(
            embed=lambda rows: self._embedder([batch.texts[row] for row in rows]) if rows and self._embedder else [],
            uncertainty=list(map(self._uncertainty, sequences)) if stack.top_k else None,
            logprobs=batch.logprobs,
        )
        groups, batch.wanted = scored_groups(
            stack,
            self._scoring,
            torch.from_numpy(per_function.T).float(),
            local,
            group_size=len(sequences),
            needs=batch.needs,
            read_answer=self._plan.read_answer,
            step=self._step_of(group),
            total_steps=self._plan.total_steps,
        )
        groups.metrics.update(batch.metrics)
        self._watch_sources(groups)
        unshaped = None
        if not stack.methods:
            trl_advantages = super().compute_advantages(replace(group, rewards=groups.rewards[0].double().numpy()))
            unshaped = torch.as_tensor(trl_advantages)[None]
        shaped = shape(stack, groups, unshaped=unshaped)
        if self._is_logged(groups.step):
            self._log(
                self._logger.entry(Sampled.of(Round(batch, {}, groups)), shaped, self._scoring, bool(stack.methods))
            )
        return groups, shaped

    def _is_logged(self, step: int) -> bool:
        every = shaping_setting(self.config, "log_rollouts_steps")
        return bool(shaping_setting(self.config, "log_rollouts") and step % every == 0)

    def _log(self, entry: LogEntry | None) -> None:
        """Groups are written many at a time, since a file for each would be slow to read."""
        assert entry is not None
        self._unwritten.append(entry._replace(notes=entry.notes | {"shaped_one_at_a_time": True}))
        if len(self._unwritten) >= _GROUPS_A_WRITE:
            self._write_log()

    def _write_log(self) -> None:
        entries, self._unwritten = self._unwritten, []
        for step in {entry.step for entry in entries}:
            self._logger.write_entries([entry for entry in entries if entry.step == step])

    def _run(self) -> None:
        try:
            super()._run()
        finally:
            self._write_log()

    def _step_of(self, group: Any) -> int:
        """The optimiser steps behind the weights that began the group."""
        if self._plan.counts_prompts:
            return min(int(self._first_prompt + group.group_id), self._plan.total_steps)
        every, first = self.config.weight_sync_steps, self._plan.first_step
        return int(max(first, (first // every + group.model_version - self._first_version) * every))

    def _uncertainty(self, sequences: list[Any]) -> float:
        top_k = min(self._plan.stack.top_k or 0, len(self.tokenizer))
        listed = _generated(sequences, "sampler_logprobs")
        entropy = listed_entropy(listed, top_k) if listed else 0.0
        if math.isnan(entropy):
            raise InputError(f"Token entropy needs {top_k} logprobs for each token, and the server did not give them.")
        return entropy

    def _drop_extra_logprobs(self, group: Any) -> None:
        """TRL's score centring must see what it asked for: the sampled token and that many of the likeliest."""
        count = self._trl_logprobs
        for sequence in (piece for rollout in group.completions_sequences for piece in rollout):
            for place, listed in enumerate(sequence.sampler_logprobs if self.num_sampler_logprobs > count else ()):
                asked = {sequence.input_ids[place], *sorted(listed, key=listed.get)[-count:]} if count else set()
                sequence.sampler_logprobs[place] = {token: listed[token] for token in listed if token in asked}


def _as_rollout(sequences: list[Any], generated_ids: list[int]) -> TokenRollout:
    """TRL starts another sequence where the chat template rewrote the history. Only its new part is added."""
    ids, mask = list[int](), list[int]()
    for previous, sequence in zip(
        [list[int](), *(sequence.input_ids for sequence in sequences)], sequences, strict=False
    ):
        shared = sum(takewhile(bool, map(eq, previous, sequence.input_ids)))
        ids, mask = ids + sequence.input_ids[shared:], mask + sequence.completion_mask[shared:]
    start = mask.index(1) if 1 in mask else len(mask)
    if list(compress(ids, mask)) != list(generated_ids):
        return TokenRollout.of(ids[:start], generated_ids, None)
    return TokenRollout.of(ids[:start], ids[start:], mask[start:])


def _generated(sequences: list[Any], name: str) -> list[Any]:
    """A rollout's values of this per-token field, for the tokens that the policy generated in any turn."""
    return [value for sequence in sequences for value in compress(getattr(sequence, name), sequence.completion_mask)]
