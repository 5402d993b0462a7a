"""The methods inside the rollout process of TRL's async trainer, on one group at a time."""

import asyncio
import copy
import logging
import math
import pickle
from collections import defaultdict
from dataclasses import dataclass, field, fields, replace
from functools import partial
from itertools import chain, compress, takewhile
from operator import eq
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import torch
from trl.trainer.async_grpo_trainer import AsyncRolloutLoop, RolloutGroup, RolloutSample, TrainingSequence

from ..._utils.errors import InputError
from ..._utils.patching import patched
from ...answers.identity import AnswerReader
from ...methods.engine.pipeline import shape
from ...methods.engine.stack import MethodStack
from ...rewards.calling import log_group_rewards
from ...rewards.entries import RewardEntry, logged_names
from ...rollouts.gather import gather_groups
from ...rollouts.groups import Groups, Shaped
from ...rollouts.record import Rollouts, Sampled
from ...rollouts.scoring import Scoring
from ...rollouts.tokens import TokenRollout
from ..checks.source_watch import SourceWatch
from ..configs import shaping_setting
from ..contract import ASYNC_LOOP_ATTRIBUTES, require_attributes
from ..logs.rollout_logging import RolloutLogger
from ..plan import log_weights, weights_of
from ..signals.vllm_entropy import listed_entropy
from .scoring import ConcurrentRewards, StartingQueue


@dataclass(frozen=True, kw_only=True)
class LoopPlan:
    """What the trainer sends to the rollout process.

    Attributes:
        rewards, scoring: Without the rewards that TRL adds, such as an environment's, which have weight 1.
        gates: For the place of each gated reward, that of its gate.
        logs_weights: The config's `reward_weights` does not give the weights, so the metrics should.
        groups_a_step: How many groups an optimiser step takes. The log is written once in that many.
        total_steps: If `counts_prompts`, this and the step count prompts, since TRL does not know the run's steps.
    """

    stack: MethodStack
    rewards: list[RewardEntry]
    gates: dict[int, int]
    logs_weights: bool
    read_answer: AnswerReader
    scoring: Scoring
    groups_a_step: int
    first_step: int = 0
    resumed_from: Path | None = None
    total_steps: int
    counts_prompts: bool


@dataclass
class _ShapedGroup(RolloutGroup):
    """A group with the results that TRL's hooks ask for. `per_function` is [reward functions, rollouts]."""

    per_function: np.ndarray = field(default_factory=partial(np.empty, 0))
    advantages: np.ndarray = field(default_factory=partial(np.empty, 0))


class ShapedRolloutLoop(AsyncRolloutLoop):
    def __init__(self, *args: Any, pickled_plan: bytes, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        require_attributes(self, ASYNC_LOOP_ATTRIBUTES)
        self._plan: LoopPlan = pickle.loads(pickled_plan)
        self.reward_func_names: list[str] = logged_names(self._plan.rewards, self.reward_func_names)
        given = zip(self._plan.rewards, self.reward_funcs, strict=True)
        self._rewards = [replace(reward, function=function) for reward, function in given]
        self._concurrent_rewards = ConcurrentRewards(self._rewards, self._plan.gates)
        # The key is the group's id.
        self._being_scored: dict[int, asyncio.Task[tuple[Rollouts, np.ndarray]]] = {}
        self._groups_to_score: StartingQueue = StartingQueue(self._groups_to_score.maxsize, self._start_scoring)
        # TRL's last reward is the one that a subclass's `generate_one` gives. With no such subclass it is empty.
        has_last_reward = type(self).generate_one is not AsyncRolloutLoop.generate_one
        names = self.reward_func_names if has_last_reward else self.reward_func_names[:-1]
        self._scoring = replace(
            self._plan.scoring, weights=dict.fromkeys(names, 1.0) | dict(self._plan.scoring.weights)
        )
        added = [RewardEntry(None, name) for name in names[len(self._rewards) :]]
        self._watch_sources = SourceWatch(self._plan.stack, self._rewards + added, logging.getLogger(__name__).warning)
        self._embedder = self._plan.stack.load_embedder(torch.device("cpu"))
        self._first_version = self.model_version
        self._first_prompt = kwargs.get("dataset_start_index", 0)
        self._logger = RolloutLogger(self.config, self._plan.stack, self._plan.stack.top_k)
        self._logger.resumed_from = self._plan.resumed_from
        self._logger.start(self._first_prompt if self._plan.counts_prompts else self._plan.first_step)
        self._trl_logprobs: int = self.num_sampler_logprobs
        self.num_sampler_logprobs: int = max(self._trl_logprobs, self._plan.stack.top_k or 0)

    async def _calculate_rewards(self, group: _ShapedGroup) -> np.ndarray:
        return group.per_function

    def compute_advantages(self, group: _ShapedGroup) -> np.ndarray:
        return group.advantages

    def _start_scoring(self, group: RolloutGroup) -> None:
        self._being_scored[group.group_id] = asyncio.create_task(self._scored(group))

    async def _scored(self, group: RolloutGroup) -> tuple[Rollouts, np.ndarray]:
        """The group's record, and TRL's [reward functions, rollouts]."""
        batch = self._batch_of(group)
        # Several groups are scored at once, so each needs a copy with its own functions.
        view = copy.copy(self)
        view.reward_funcs = self._concurrent_rewards.for_trl(batch)
        return batch, await AsyncRolloutLoop._calculate_rewards(view, group)

    async def _score_group(self, group: RolloutGroup) -> list[RolloutSample]:
        """TRL's samples for the group, if any rollout has an advantage, and whether or not the rewards differ."""
        batch, per_function = await self._being_scored.pop(group.group_id)
        batch.scores = torch.from_numpy(per_function[: len(self._scoring.weights)].T).float()
        # Shaping runs in a thread, so that generation does not wait for it.
        groups, shaped = await asyncio.to_thread(self._shape, group, batch)
        rewards = groups.rewards[0].double().numpy()
        advantages = shaped.advantages[0].double().numpy()
        self._drop_extra_logprobs(group)
        kept = []
        for sequences, is_kept in zip(group.completions_sequences, shaped.kept[0], strict=True):
            kept.append(sequences if is_kept else [])
        group_fields = {declared.name: getattr(group, declared.name) for declared in fields(group)}
        group_fields["completions_sequences"] = kept
        scored = _ShapedGroup(**group_fields, per_function=per_function, advantages=advantages)
        samples: list[RolloutSample] = await super()._score_group(scored)
        # TRL's async loop would add the rewards without their weights.
        self._rates["reward"][0] += float(np.nansum(rewards) - np.nansum(per_function))
        self._push_metrics(groups.metrics)
        if not advantages.any():
            return []
        samples = samples or await self._samples_of_level_group(scored)
        for sample, reward in zip(samples, np.repeat(rewards, list(map(len, kept))).tolist(), strict=True):
            sample.metrics |= {"reward_trained": reward, "reward_group_std": float(np.nanstd(rewards))}
        return samples

    async def _samples_of_level_group(self, scored: _ShapedGroup) -> list[RolloutSample]:
        """TRL makes no samples of a group with equal rewards. Here it sees unequal ones, and logs nothing of them."""
        unequal = np.broadcast_to(np.arange(len(scored.advantages), dtype=float), scored.per_function.shape)
        # The swap is safe, because `_score_group` awaits nothing here and so no other task can see it.
        with patched(self, _rates=defaultdict(lambda: [0.0, 0.0])):
            samples: list[RolloutSample] = await super()._score_group(replace(scored, per_function=unequal))
        for sample in samples:
            sample.metrics.clear()
        return samples

    def _batch_of(self, group: RolloutGroup) -> Rollouts:
        step = self._step_of(group)
        column = shaping_setting(self.config, "source_column")
        needs = set(self._plan.stack.needs_at(step, self._plan.total_steps))
        if self._logger.is_due(step):
            needs.add("turns")
        if column:
            # Each source's metrics include its mean length.
            needs.add("lengths")
        row = {name: values[0] for name, values in group.reward_kwargs.items()}
        batch = Rollouts(
            group_size=len(group.prompts),
            needs=frozenset(needs),
            rows=[row | {"prompt": prompt} for prompt in group.prompts],
            source_column=column,
            tokens=list(map(_as_rollout, group.completions_sequences, group.completions_ids)),
        )
        length_limit = self.config.max_completion_length or math.inf
        batch.decode(batch.rows, group.completions, self.tokenizer, self.eos_token_ids, length_limit)
        return batch

    def _shape(self, group: RolloutGroup, batch: Rollouts) -> tuple[Groups, Shaped]:
        stack = self._plan.stack
        logprobs = [_generated(sequences, "old_log_probs") for sequences in group.completions_sequences]
        batch.loss_lengths = list(map(len, logprobs))
        batch.logprobs = [fmean(values or [0]) for values in logprobs]
        if "uncertainty" in batch.needs:
            batch.uncertainty = list(map(self._uncertainty, group.completions_sequences))
        step = self._step_of(group)
        rewards = [replace(reward, weight=reward.weight_at(step, self._plan.total_steps)) for reward in self._rewards]
        scoring = replace(self._scoring, weights={**self._scoring.weights, **weights_of(rewards)})
        groups = gather_groups(
            batch,
            scoring,
            read_answer=self._plan.read_answer,
            groups_to_shape=stack.groups_to_shape,
            embed=lambda rows: self._embedder([batch.texts[row] for row in rows]) if rows and self._embedder else [],
            step=step,
            total_steps=self._plan.total_steps,
        )
        log_group_rewards(rewards, batch, groups)
        if self._plan.logs_weights:
            log_weights(rewards, groups)
        self._watch_sources(groups)
        unshaped = None
        if not stack.entries:
            trl_advantages = super().compute_advantages(replace(group, rewards=groups.rewards[0].double().numpy()))
            unshaped = torch.as_tensor(trl_advantages)[None]
        shaped = shape(stack, groups, unshaped=unshaped)
        if self._logger.is_due(groups.step):
            self._logger.add(Sampled.of(batch), shaped, scoring, is_replayable=bool(stack.entries), is_async=True)
        # A file for each group would be slow to read, and a kill loses what is not written yet.
        if len(self._logger.unwritten) >= self._plan.groups_a_step or not self._logger.is_due(groups.step):
            self._logger.flush()
        return groups, shaped

    async def _run_loops(self, *args: object, **kwargs: object) -> None:
        try:
            await super()._run_loops(*args, **kwargs)
        # TRL closes its event loop next, so no task may be left running.
        finally:
            for task in self._being_scored.values():
                task.cancel()
            await asyncio.gather(*self._being_scored.values(), return_exceptions=True)

    def _run(self) -> None:
        try:
            super()._run()
        finally:
            self._logger.flush()

    def _step_of(self, group: RolloutGroup) -> int:
        """The optimiser steps behind the weights that began the group."""
        if self._plan.counts_prompts:
            return min(int(self._first_prompt + group.group_id), self._plan.total_steps)
        every = self.config.weight_sync_steps
        first = self._plan.first_step
        return int(max(first, (first // every + group.model_version - self._first_version) * every))

    def _uncertainty(self, sequences: list[TrainingSequence]) -> float:
        top_k = min(self._plan.stack.top_k or 0, len(self.tokenizer))
        listed = _generated(sequences, "sampler_logprobs")
        entropy = listed_entropy(listed, top_k) if listed else 0.0
        if math.isnan(entropy):
            raise InputError(f"Token entropy needs {top_k} logprobs for each token, and the server did not give them.")
        return entropy

    def _drop_extra_logprobs(self, group: RolloutGroup) -> None:
        """TRL's score centring must see what it asked for: the sampled token and that many of the likeliest."""
        count = self._trl_logprobs
        if self.num_sampler_logprobs <= count:
            return
        for sequence in chain(*group.completions_sequences):
            for place, listed in enumerate(sequence.sampler_logprobs):
                asked = {sequence.input_ids[place], *sorted(listed, key=listed.get)[-count:]} if count else set()
                sequence.sampler_logprobs[place] = {token: listed[token] for token in listed if token in asked}


def _as_rollout(sequences: list[TrainingSequence], generated_ids: list[int]) -> TokenRollout:
    """TRL starts another sequence where the chat template rewrote the history. Only its new part is added."""
    ids: list[int] = []
    mask: list[int] = []
    previous: list[int] = []
    for sequence in sequences:
        shared = sum(takewhile(bool, map(eq, previous, sequence.input_ids)))
        ids += sequence.input_ids[shared:]
        mask += sequence.completion_mask[shared:]
        previous = sequence.input_ids
    start = mask.index(1) if 1 in mask else len(mask)
    if list(compress(ids, mask)) != list(generated_ids):
        return TokenRollout.of(ids[:start], generated_ids, None)
    return TokenRollout.of(ids[:start], ids[start:], mask[start:])


def _generated(sequences: list[TrainingSequence], name: str) -> list[Any]:
    """A rollout's values of this per-token field, for the tokens that the policy generated in any turn."""
    values: list[Any] = []
    for sequence in sequences:
        values += compress(getattr(sequence, name), sequence.completion_mask)
    return values
