"""A stored batch as the `Groups` that a method takes, or the reason that it cannot be."""

import json
from collections.abc import Collection, Hashable
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from tqdm.auto import tqdm

from .._utils.errors import InputError
from ..answers.identity import MathAnswer, answer_ids_and_keys, answers_or_texts, text_key
from ..embeddings import DEFAULT_EMBEDDING_MODEL, POLICY, Embedder, as_embedder
from ..methods.engine.stack import MethodStack
from ..rollouts.groups import Groups, Shaped, Turn
from ..rollouts.log import REWARD_PREFIX, StoredBatch
from ..rollouts.record import prompt_key
from ..rollouts.scoring import Scoring
from ..rollouts.signals import NUMBERS, Gathering
from ..rollouts.turns import turn_fields


class MissingSignalError(InputError):
    pass


@dataclass
class SignalSettings:
    """How all batches of a log are read.

    Attributes:
        by_value: Whether maths answers are compared by value, and not only by their spelling.
        embedders: The models that are loaded so far.
    """

    path: Path
    embedding_model: str | Embedder | None
    by_value: bool
    embedders: dict[str | int, Embedder] = field(default_factory=dict)


class StoredSignals:
    """The trained groups of one batch. What takes time to work out, such as embeddings, is kept for the next method."""

    def __init__(self, batch: StoredBatch, settings: SignalSettings) -> None:
        self._batch = batch
        self._header = batch.header
        self._settings = settings
        self._count = batch.header.trained_groups or batch.group_count
        self._known_answers: dict[int, tuple[list[int], list[int]]] = {}
        self._known_vectors: dict[tuple[str | int, int], Tensor] = {}

    def groups(self, stack: MethodStack) -> Groups:
        """The groups, with the signals that these methods need."""
        header = self._header
        groups = self._scored_groups(needs_correctness="correct" in stack.needs)
        needs = stack.needs_at(groups.step, groups.total_steps)
        wanted = stack.groups_to_shape(groups)
        shaped = wanted.nonzero()[:, 0].tolist()
        every = range(self._count)

        if "uncertainty" in needs and header.top_k not in (None, stack.top_k):
            raise self._lacks(f"the uncertainty over the top {stack.top_k} tokens", f"It has top_k={header.top_k}")
        fields = self._numbers(needs, groups.rewards)
        answers = torch.zeros(self._count, 2, header.group_size, dtype=torch.long)
        if shaped:
            answers[wanted] = torch.tensor(list(map(self._answers, shaped)))
        fields["answer_ids"] = answers[:, 0]
        fields["answer_keys"] = answers[:, 1]
        if "answer" in self._batch.names:
            readable = torch.tensor(self._batch.column("answer").is_valid().to_numpy())
            fields["readable"] = readable.view(-1, header.group_size)[: self._count]
        if "embeddings" in needs:
            vectors = self._embeddings(stack, shaped) if shaped else torch.zeros(0, header.group_size, 1)
            fields["embeddings"] = vectors.new_zeros(self._count, *vectors.shape[1:]).index_put((wanted,), vectors)
        if "texts" in needs:
            fields["texts"] = [self._batch.of_group("completion", group) for group in every]
        if "prompts" in needs:
            fields["prompt_keys"] = list(map(self._prompt_key, every))
            fields["rows"] = list(map(self._data_row, every))
        if "turns" in needs:
            fields |= self._turns(groups.rewards)
        return replace(groups, **fields)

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
        if self._header.format_version < 3:
            raise self._lacks("the rollouts' turns", "The release that wrote it did not log them")
        lengths = self._table("length").nan_to_num().long().flatten().tolist()
        turns = [[turn] for turn in map(Turn, column("prompt"), column("completion"), lengths)]
        return turn_fields(turns, rewards.nan_to_num().view(-1, 1).tolist(), rewards.size(1))

    def _table(self, name: str) -> Tensor:
        return torch.tensor(self._batch.grouped(name)[: self._count], dtype=torch.float32)

    def _scored_groups(self, needs_correctness: bool) -> Groups:
        header = self._header
        if needs_correctness and header.correctness is None:
            remedy = f"Give as correctness_reward one of: {', '.join(header.weights)}"
            raise self._lacks("one reward that says which rollouts are correct", remedy)
        scoring = Scoring(header.weights, header.scale_rewards, header.normalizes, header.correctness)
        by_function = {name: self._table(REWARD_PREFIX + name) for name in header.weights}
        sources = list(self._batch.grouped("source")[: self._count, 0]) if "source" in self._batch.names else None
        groups = scoring.groups(by_function, self._table("reward"))
        return replace(groups, sources=sources, step=self._batch.step, total_steps=header.total_steps)

    def _numbers(self, needs: Collection[str], rewards: Tensor) -> dict[str, Any]:
        fields = {}
        for signal in NUMBERS:
            if signal.name not in needs:
                continue
            values = self._table(signal.column)
            if not (values.isnan() & ~rewards.isnan()).any():
                values = values.nan_to_num()
                fields[signal.field] = values.long() if signal.gathering is Gathering.COUNT else values
            elif not signal.is_optional:
                remedy = "Train with log_uncertainty set to true"
                if self._header.is_imported:
                    remedy = f"Add a column '{signal.column}'"
                raise self._lacks(f"each rollout's {signal.column} at step {self._batch.step}", remedy)
        return fields

    def _answers(self, group: int) -> tuple[list[int], list[int]]:
        """A group's answer ids and keys: as stored, and otherwise from the answers' texts."""
        if group in self._known_answers:
            return self._known_answers[group]
        ids = self._batch.of_group("answer_id", group)
        keys = self._batch.of_group("answer_key", group)
        texts = self._batch.of_group("answer", group)
        # Before version 4, a group with no readable answer was stored with one id for all its rollouts.
        if "answer" in self._batch.names and set(texts) == {None}:
            text_keys = list(map(text_key, self._batch.of_group("completion", group)))
            ids, keys = answer_ids_and_keys(answers_or_texts(texts, text_keys), by_value=False)
        elif None in ids or None in keys:
            are_maths = self._header.answers_are_maths
            answers: list[Hashable] = [MathAnswer(text) if are_maths and text is not None else text for text in texts]
            computed_ids, keys = answer_ids_and_keys(answers, self._settings.by_value)
            if None in ids:
                ids = computed_ids
        self._known_answers[group] = ids, keys
        return ids, keys

    def _first(self, name: str, group: int) -> Any:
        return self._batch.of_group(name, group)[0]

    def _prompt_key(self, group: int) -> str:
        return str(self._first("prompt_key", group) or prompt_key({"prompt": self._first("prompt", group)}))

    def _data_row(self, group: int) -> Any:
        stored = self._first("row", group)
        if stored:
            return json.loads(stored)
        return {"prompt": self._first("prompt", group), "answer": self._first("gold", group)}

    def _embeddings(self, stack: MethodStack, groups: list[int]) -> Tensor:
        requested = stack.embedding_model
        logged = self._header.embedding_model
        model = self._settings.embedding_model
        # A method that names no embedder of its own gets the run's embeddings.
        if not model and requested not in (DEFAULT_EMBEDDING_MODEL, logged):
            model = requested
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
        key = model if isinstance(model, str) else id(model)
        embedders = self._settings.embedders
        known = self._known_vectors
        if key not in embedders:
            embedders[key] = as_embedder(model, None)
        missing = [group for group in groups if (key, group) not in known]
        for group in tqdm(missing, "Embedding", unit="group", delay=2, leave=False):
            texts = self._batch.of_group("completion", group)
            known[key, group] = torch.as_tensor(embedders[key](texts)).float().cpu()
        return torch.stack([known[key, group] for group in groups])

    def _lacks(self, what: str, remedy: str) -> MissingSignalError:
        return MissingSignalError(f"needs {what}, which '{self._settings.path}' lacks. {remedy}.")
