"""A stored batch as the `Groups` that a method takes, or the reason that it cannot be."""

import json
from collections.abc import Collection, Hashable, Mapping
from dataclasses import dataclass, field, replace
from itertools import chain, compress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from tqdm.auto import tqdm

from .._utils.errors import InputError
from ..answers.identity import MathAnswer, answer_ids_and_keys, answers_or_texts, text_key
from ..embeddings import DEFAULT_EMBEDDING_MODEL, POLICY, Embedder, as_embedder
from ..methods import Groups, Turn
from ..methods.engine.stack import MethodStack, Shaped
from ..rollouts.gather import prompt_key
from ..rollouts.log import REWARD_PREFIX, StoredBatch
from ..rollouts.scoring import DEFAULT_THRESHOLD, Scoring, find_correctness, roles_in_log
from ..rollouts.turns import turn_fields


class MissingSignalError(InputError):
    pass


@dataclass
class SignalSettings:
    """How all batches of a source are read.

    Attributes:
        by_value: Whether maths answers are compared by value, and not only by their spelling.
        correctness: The fields of `Correctness` that take the place of the run's own.
        embedders: The models that are loaded so far.
    """

    source: Path
    embedding_model: str | Embedder | None
    by_value: bool
    correctness: Mapping[str, Any]
    embedders: dict[Any, Embedder] = field(default_factory=dict)


class StoredSignals:
    """The trained groups of one batch. What takes time to work out, such as embeddings, is kept for the next method."""

    def __init__(self, batch: StoredBatch, settings: SignalSettings) -> None:
        self._batch, self._notes, self._settings = batch, batch.notes, settings
        self._count = self._notes.get("trained_groups", batch.group_count)
        self._known_answers: dict[int, tuple[list[int], list[int]]] = {}
        self._known_vectors: dict[tuple[Any, int], Tensor] = {}

    def groups(self, stack: MethodStack) -> Groups:
        notes, size, every = self._notes, self._batch.group_size, range(self._count)
        scores = self._scores(is_correct_needed="correct" in stack.needs)
        rewards = scores["rewards"]
        sources = list(self._batch.grouped("source")[: self._count, 0]) if "source" in self._batch.names else None
        needs, wanted = stack.needs_at(self._batch.step, notes["total_steps"]), stack.groups_to_shape(rewards, sources)
        shaped = list(compress(every, wanted.tolist()))
        answers = torch.zeros(len(rewards), 2, size, dtype=torch.long)
        if shaped:
            answers[wanted] = torch.tensor(list(map(self._answers, shaped)))
        embeddings = None
        if "embeddings" in needs:
            vectors = self._embeddings(stack, shaped) if shaped else torch.zeros(0, size, 1)
            embeddings = vectors.new_zeros(*rewards.shape, vectors.size(-1)).index_put((wanted,), vectors)
        if "uncertainty" in needs and notes.get("top_k") not in (None, stack.top_k):
            raise self._lacks(f"the uncertainty over the top {stack.top_k} tokens", f"It has top_k={notes['top_k']}")
        lengths, loss_lengths = self._needed("lengths", needs, rewards), self._table("loss_length")
        readable = self._batch.column("answer").is_valid().to_numpy() if "answer" in self._batch.names else None
        return Groups(
            **scores,
            uncertainty=self._needed("uncertainty", needs, rewards),
            logprobs=self._needed("logprobs", needs, rewards),
            answer_ids=answers[:, 0],
            answer_keys=answers[:, 1],
            readable=None if readable is None else torch.tensor(readable).view(-1, size)[: self._count],
            embeddings=embeddings,
            lengths=None if lengths is None else lengths.long(),
            loss_lengths=None if lengths is None else loss_lengths.where(~loss_lengths.isnan(), lengths).long(),
            texts=[self._batch.of_group("completion", group) for group in every] if "texts" in needs else None,
            prompt_keys=list(map(self._prompt_key, every)) if "prompts" in needs else None,
            rows=list(map(self._data_row, every)) if "prompts" in needs else None,
            **(self._turns(rewards) if "turns" in needs else {}),
            sources=sources,
            step=self._batch.step,
            total_steps=notes["total_steps"],
        )

    def as_trained(self) -> tuple[Groups, Shaped]:
        """The groups with the advantages that the log holds."""
        groups = self.groups(MethodStack([]))
        by_turn = None
        if "turn_advantages" in self._batch.names:
            groups = replace(groups, **self._turns(groups.rewards))
            mask = groups.require("turn_mask")
            stored = self._batch.column("turn_advantages").to_pylist()[: groups.rewards.numel()]
            by_turn = torch.zeros(mask.shape).masked_scatter(mask, torch.tensor(list(chain(*stored))))
        kept = self._table("trained").bool()
        return groups, Shaped(self._table("shaped_reward"), kept, self._table("advantage"), by_turn)

    def _turns(self, rewards: Tensor) -> dict[str, Any]:
        def column(name: str) -> list[Any]:
            return [value for group in range(self._count) for value in self._batch.of_group(name, group)]

        if "transcript" in self._batch.names and None not in (transcripts := column("transcript")):
            turns = [[Turn(**turn) for turn in episode] for episode in transcripts]
            return turn_fields(turns, column("turn_rewards"), rewards.size(1))
        if self._notes["format_version"] < 3:
            raise self._lacks("the rollouts' turns", "The release that wrote it did not log them")
        lengths = self._table("length").nan_to_num().long().flatten().tolist()
        turns = [[turn] for turn in map(Turn, column("prompt"), column("completion"), lengths)]
        return turn_fields(turns, rewards.nan_to_num().view(-1, 1).tolist(), rewards.size(1))

    def _table(self, name: str) -> Tensor:
        return torch.tensor(self._batch.grouped(name)[: self._count], dtype=torch.float32)

    def _scores(self, is_correct_needed: bool) -> dict[str, Any]:
        notes = self._notes
        weights = notes.get("weights") or dict.fromkeys(self._batch.reward_names, 1.0)
        rule = {**(notes.get("correctness") or {}), **self._settings.correctness}
        named = None if rule.get("is_exclusive") and "reward" not in self._settings.correctness else rule.get("reward")
        roles = roles_in_log(notes, weights)
        correctness = find_correctness(weights, roles, named, rule.get("threshold", DEFAULT_THRESHOLD))
        # The run had no such rule, so it may not hold.
        if correctness and correctness.is_exclusive and not rule.get("is_exclusive"):
            correctness = correctness if not correctness.is_ambiguous(self._by_function(weights)).any() else None
        scoring = Scoring(weights, notes["scale_rewards"], notes.get("normalizes", False), correctness)
        if is_correct_needed and scoring.correctness is None:
            remedy = f"Give as correctness_reward one of: {', '.join(scoring.weights)}"
            raise self._lacks("one reward that says which rollouts are correct", remedy)
        # A source that does not name its weights still has the sum that they gave.
        return scoring.group_fields(self._by_function(weights), self._table("reward"))

    def _by_function(self, names: Collection[str]) -> dict[str, Tensor]:
        return {name: self._table(REWARD_PREFIX + name) for name in names}

    def _needed(self, signal: str, needs: Collection[str], rewards: Tensor) -> Tensor | None:
        if signal not in needs:
            return None
        values = self._table(column := signal.removesuffix("s"))
        if (values.isnan() & ~rewards.isnan()).any():
            remedy = "Train with log_uncertainty set to true" if "top_k" in self._notes else f"Add a column '{column}'"
            raise self._lacks(f"each rollout's {column} at step {self._batch.step}", remedy)
        return values.nan_to_num()

    def _answers(self, group: int) -> tuple[list[int], list[int]]:
        """A group's answer ids and keys: as stored, and otherwise from the answers' texts."""
        if group in self._known_answers:
            return self._known_answers[group]
        ids = self._batch.of_group("answer_id", group)
        keys = self._batch.of_group("answer_key", group)
        texts = self._batch.of_group("answer", group)
        if "answer" in self._batch.names and set(texts) == {
            None
        }:  # before version 4, such a group was stored with one id
            text_keys = list(map(text_key, self._batch.of_group("completion", group)))
            ids, keys = answer_ids_and_keys(answers_or_texts(texts, text_keys), by_value=False)
        elif None in ids or None in keys:
            are_maths = self._notes["answers_are_maths"]
            answers: list[Hashable] = [MathAnswer(text) if are_maths and text is not None else text for text in texts]
            computed_ids, keys = answer_ids_and_keys(answers, self._settings.by_value)
            ids = computed_ids if None in ids else ids
        self._known_answers[group] = ids, keys
        return ids, keys

    def _first(self, name: str, group: int) -> Any:
        return self._batch.of_group(name, group)[0]

    def _prompt_key(self, group: int) -> str:
        return str(self._first("prompt_key", group) or prompt_key({"prompt": self._first("prompt", group)}))

    def _data_row(self, group: int) -> Any:
        if stored := self._first("row", group):
            return json.loads(stored)
        return {"prompt": self._first("prompt", group), "answer": self._first("gold", group)}

    def _embeddings(self, stack: MethodStack, groups: list[int]) -> Tensor:
        requested, logged = stack.embedding_model, self._notes.get("embedding_model")
        model = self._settings.embedding_model or (
            None if requested in (DEFAULT_EMBEDDING_MODEL, logged) else requested
        )
        if model is not None and model != POLICY:
            return self._embedded(model, groups)
        products = [self._batch.of_group("embedding_products", group) for group in groups]
        is_other = model == POLICY and logged != POLICY
        if is_other or any(None in rows for rows in products):
            which = "the policy's embeddings" if is_other else "the embeddings of some groups that it would shape"
            raise self._lacks(which, "Give a sentence-transformers embedding_model to embed the completions with")
        # Vectors with the stored inner products are the embeddings, up to a rotation of each group.
        values, directions = torch.linalg.eigh(torch.tensor(np.array(products)))
        vectors: Tensor = directions * values.clamp(min=0).sqrt()[:, None, :]
        return vectors

    def _embedded(self, model: str | Embedder, groups: list[int]) -> Tensor:
        key, embedders, known = (
            model if isinstance(model, str) else id(model),
            self._settings.embedders,
            self._known_vectors,
        )
        if key not in embedders:
            embedders[key] = as_embedder(model, None)
        for group in tqdm(
            [g for g in groups if (key, g) not in known], "Embedding", unit="group", delay=2, leave=False
        ):
            known[key, group] = torch.as_tensor(embedders[key](self._batch.of_group("completion", group))).float().cpu()
        return torch.stack([known[key, group] for group in groups])

    def _lacks(self, what: str, remedy: str) -> MissingSignalError:
        return MissingSignalError(f"needs {what}, which '{self._settings.source}' lacks. {remedy}.")
