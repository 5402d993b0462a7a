"""`log_rollouts`: each training rollout with what the methods made of it."""

import json
import math
from collections.abc import Hashable, Sequence
from dataclasses import asdict
from itertools import chain
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import pyarrow as pa
import torch
from torch import Tensor
from transformers import TrainerCallback

from ..._utils.plain import as_plain
from ..._utils.ranks import gather, rank
from ...answers.golds import gold_as_text
from ...answers.identity import AnswerReader, MathAnswer, answer_as_text
from ...answers.transcript import prompt_as_text
from ...methods.engine.hooks import name_of
from ...methods.engine.metrics import plain_advantages
from ...methods.engine.stack import MethodStack, Shaped
from ...methods.registry import describe
from ...rollouts.gather import prompt_key
from ...rollouts.log import (
    FOLDER,
    REWARD_PREFIX,
    keep_off_the_hub,
    rewind,
    text_array,
    transcript_array,
    write_batch,
)
from ...rollouts.scoring import Scoring
from ...rollouts.turns import as_lists
from ..configs import shaping_setting
from ..rollouts import GenerationBatch, Round, Sampled
from .live_diagnosis import TroubleWatch

_PLACE = ("step", "group")


class _Row(NamedTuple):
    prompt: str
    completion: str
    answer: Hashable
    gold: str | None
    length: int
    loss_length: int
    is_cut_off: bool
    logprob: float
    prompt_key: str
    last_observation: str | None


class LogEntry(NamedTuple):
    step: int
    table: pa.Table
    notes: dict[str, Any]


class RolloutLogger(TrainerCallback):
    def __init__(self, args: Any, stack: MethodStack, read_answer: AnswerReader, top_k: int | None) -> None:
        self._args = args
        self._stack = stack
        self._read_answer = read_answer
        self._top_k = top_k
        self._length_limit = args.max_completion_length or math.inf
        self._written: dict[int, tuple[int, int]] = {}  # for each step, how many files and groups are in the log
        self._watch: TroubleWatch | None = None
        self.resumed_from: Path | None = None

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if state.is_world_process_zero:
            self.start(state.global_step, state.log_history)

    def start(self, step: int, history: Sequence[dict[str, Any]] = ()) -> None:
        self._written, args, run = {}, self._args, Path(self._args.output_dir)
        is_same_run = self.resumed_from is not None and self.resumed_from.resolve().parent == run.resolve()
        rewind(run / FOLDER, step if is_same_run else 0)
        self._watch = TroubleWatch(args, history) if shaping_setting(args, "diagnose_while_training") else None
        if args.push_to_hub and shaping_setting(args, "log_rollouts"):
            keep_off_the_hub(run)

    def is_due(self, step: int) -> bool:
        """Whether a batch that is generated at this step is the first in its logging interval."""
        args = self._args
        steps_a_batch = math.ceil(args.steps_per_generation * args.num_iterations / args.gradient_accumulation_steps)
        is_first = step % shaping_setting(args, "log_rollouts_steps") < steps_a_batch
        return bool(shaping_setting(args, "log_rollouts") and is_first)

    def write(self, sampled: Sampled, shaped: Shaped, scoring: Scoring, is_replayable: bool) -> None:
        """Every rank must call this."""
        if entry := self.entry(sampled, shaped, scoring, is_replayable):
            self.write_entries([entry])

    def write_entries(self, entries: Sequence[LogEntry]) -> None:
        """As one file. They are of one step, and only a single entry may have groups that were not trained on."""
        step, notes = entries[0].step, dict(entries[0].notes)
        table = pa.concat_tables([entry.table for entry in entries], promote_options="default")
        notes["trained_groups"] = sum(entry.notes["trained_groups"] for entry in entries)
        notes["answers_are_maths"] = any(entry.notes["answers_are_maths"] for entry in entries)
        logged = [entry.notes["metrics"] for entry in entries]
        notes["metrics"] = {name: fmean(m[name] for m in logged if name in m) for name in dict.fromkeys(chain(*logged))}
        number, first_group = self._written.get(step, (0, 0))
        self._written[step] = (number + 1, first_group + len(table) // notes["group_size"])
        place = [[step] * len(table), [first_group + row // notes["group_size"] for row in range(len(table))]]
        columns = dict(zip([*_PLACE, *table.column_names], [*place, *table.columns], strict=True))
        file = write_batch(Path(self._args.output_dir) / FOLDER, step, number, columns, notes)
        if self._watch:
            self._watch.look_at(file)

    def entry(self, sampled: Sampled, shaped: Shaped, scoring: Scoring, is_replayable: bool) -> LogEntry | None:
        """On the first rank, but all must call this. The groups that were trained on come first, in their order."""
        gathered = [gather(self._local_rows(drawn.batch)) for drawn in sampled.rounds]
        if rank() != 0:
            return None
        groups, size = sampled.groups, sampled.groups.rewards.size(1)
        are_maths = any(isinstance(row.answer, MathAnswer) for rows in gathered for row in rows)
        rounds = [
            pa.table({"round": [number] * len(rows), **_sampled_columns(drawn, rows, scoring, are_maths)})
            for number, (drawn, rows) in enumerate(zip(sampled.rounds, gathered, strict=True))
        ]
        table = pa.concat_tables(rounds)
        plain = torch.cat([plain_advantages(drawn.groups) for drawn in sampled.rounds])
        plain[sampled.trained] = plain_advantages(groups)  # with batch scaling, the two differ
        columns = dict(zip(table.column_names, table.columns, strict=True)) | {
            "shaped_reward": _numbers(sampled.spread(shaped.rewards, torch.nan)),
            "plain_advantage": _numbers(plain),
            "advantage": _numbers(sampled.spread(shaped.advantages, 0)),
            "trained": pa.array(sampled.spread(shaped.kept, False).flatten().numpy()),
        }
        sampled_rows = list(chain(*gathered))
        columns |= _turn_columns(sampled, shaped, sampled_rows, "turns" in self._stack.needs)
        # The length misleads if a rollout ends on the limit's last token, or if tools used up some of the limit.
        if any(row.is_cut_off != (row.length >= self._length_limit) for row in sampled_rows):
            columns["cut_off"] = pa.array([row.is_cut_off for row in sampled_rows])
        recorded = {name: values.float() for name, values in groups.columns.items() if name not in {*columns, *_PLACE}}
        columns |= {name: _numbers(sampled.spread(values, torch.nan)) for name, values in recorded.items()}

        order = [*sampled.trained, *sorted(set(range(len(plain))) - set(sampled.trained))]
        rows = [group * size + rollout for group in order for rollout in range(size)]
        source = self._stack.embedding_model
        notes = {
            "group_size": size,
            "trained_groups": len(sampled.trained),
            "total_steps": groups.total_steps,
            "logged_every": shaping_setting(self._args, "log_rollouts_steps"),
            **asdict(scoring),
            "methods": list(map(describe, self._stack.methods)) if is_replayable else None,
            "token_method": self._stack.token_method and name_of(self._stack.token_method),
            "top_k": self._top_k,
            "embedding_model": source if isinstance(source, str | None) else f"<{type(source).__name__}>",
            "answers_are_maths": are_maths,
            "metrics": groups.metrics,
        }
        return LogEntry(groups.step, pa.table(columns).take(rows), notes)

    def _local_rows(self, batch: GenerationBatch) -> list[_Row]:
        return [
            _Row(
                prompt=prompt_as_text(prompt),
                completion=batch.texts[i],
                answer=self._read_answer(batch.texts[i], gold, prompt).answer,
                gold=None if gold is None else gold_as_text(gold),
                length=length,
                loss_length=batch.loss_lengths[i],
                is_cut_off=len(batch.rollouts[i].completion) >= self._length_limit and not batch.has_end_token[i],
                logprob=math.nan if batch.logprobs is None else batch.logprobs[i],
                prompt_key=prompt_key(batch.rows[i]),
                last_observation=batch.last_observations[i] or None if batch.last_observations else None,
            )
            for i, (prompt, gold, length) in enumerate(zip(batch.prompts, batch.golds, batch.lengths, strict=True))
        ]


def _sampled_columns(sampled: Round, rows: list[_Row], scoring: Scoring, are_maths: bool) -> dict[str, Any]:
    """What is known of one round's rollouts before any method has run."""
    groups, wanted = sampled.groups, sampled.batch.wanted
    assert wanted is not None
    size = groups.rewards.size(1)
    is_unwanted = (~wanted).repeat_interleave(size).numpy()
    by_field = _Row._make(zip(*rows, strict=True))._asdict()
    columns = {
        "prompt": text_array(by_field["prompt"]),
        "completion": text_array(by_field["completion"]),
        "answer": text_array(map(answer_as_text, by_field["answer"])),
        "gold": text_array(by_field["gold"]),
        **{REWARD_PREFIX + name: _numbers(values) for name, values in groups.rewards_by_function.items()},
        "reward": _numbers(scoring.total(groups.rewards_by_function)),
        "correct": _numbers(groups.correct, len(rows)),
        "length": pa.array(by_field["length"]),
        "loss_length": pa.array(by_field["loss_length"]),
        "uncertainty": _numbers(groups.uncertainty, len(rows)),
        "logprob": _numbers(torch.tensor(by_field["logprob"]) if groups.logprobs is None else groups.logprobs),
        "prompt_key": text_array(by_field["prompt_key"]),
    }
    if groups.sources is not None:
        columns["source"] = text_array(source for source in groups.sources for _ in range(size))
    # Replay takes stored ids for exact, but maths answers are compared by value only for a method that needs it.
    if "answers" in sampled.batch.needs or not are_maths:
        columns["answer_id"] = pa.array(groups.require("answer_ids").flatten().numpy(), mask=is_unwanted)
    if groups.answer_keys is not None:
        columns["answer_key"] = pa.array(groups.answer_keys.flatten().numpy(), mask=is_unwanted)
    if groups.embeddings is not None:
        wide = groups.embeddings.double()
        products = (wide @ wide.mT).flatten(0, 1).tolist()
        columns["embedding_products"] = pa.array(products, pa.list_(pa.float64()), mask=is_unwanted)
    if groups.rows is not None:
        stored = [json.dumps(as_plain(row, depth=0)) for row in groups.rows]
        columns["row"] = text_array(None if rollout else text for text in stored for rollout in range(size))
    return columns


def _turn_columns(sampled: Sampled, shaped: Shaped, rows: list[_Row], is_needed: bool) -> dict[str, pa.Array]:
    """None of them, if every rollout is a plain completion and no method reads turns."""
    rounds = [batch.groups for batch in sampled.rounds]
    episodes = [episode for groups in rounds for group in groups.turns or () for episode in group]
    endings = [row.last_observation for row in rows]
    if not episodes or not (is_needed or any(endings) or max(map(len, episodes)) > 1):
        return {}
    rewards = [
        row for groups in rounds for row in as_lists(groups.require("turn_rewards"), groups.require("turn_mask"))
    ]
    columns = {"transcript": transcript_array(episodes), "turn_rewards": pa.array(rewards, pa.list_(pa.float32()))}
    advantages = shaped.turn_advantages
    if advantages is None:
        advantages = shaped.advantages[..., None] * sampled.groups.require("turn_mask")
    every = sampled.spread(advantages, 0).flatten(0, 1).tolist()
    lists = [row[: len(episode)] for row, episode in zip(every, episodes, strict=True)]
    columns["turn_advantages"] = pa.array(lists, pa.list_(pa.float32()))
    return columns | ({"last_observation": text_array(endings)} if any(endings) else {})


def _numbers(values: Tensor | None, count: int = 0) -> pa.Array:
    """A float32 column, with null in place of NaN. If there are no values, it has `count` nulls."""
    values = torch.full((count,), torch.nan) if values is None else values
    return pa.array(values.detach().float().flatten().contiguous().numpy(), from_pandas=True)
