"""The record of a generated batch. Each step of training fills in its part, in the order of the fields."""

import hashlib
import json
from collections.abc import Collection, Iterable, Mapping, Sequence, Sized
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain, islice
from typing import TYPE_CHECKING, Any, NamedTuple, Self, TypeVar

from torch import Tensor

from .._utils.errors import require_column
from .._utils.ranks import gather, rank, world_size
from ..answers.golds import GOLD_COLUMNS, find_golds, gold_as_text
from ..answers.identity import AnswerReader, Reading, text_key
from ..answers.transcript import (
    Text,
    decode_completions,
    exact_decoder,
    joined_turns,
    prompt_as_text,
    with_parsed_parts,
)
from .groups import Groups, Turn
from .tokens import TokenRollout

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

T = TypeVar("T")
Row = Mapping[str, Any]
_PROMPT_COLUMNS = ("prompt", "image", "images")
_WITHOUT_IMAGES = json.JSONEncoder(default=lambda image: None)


class Note(NamedTuple):
    """What a judge said of a rollout's group, and the tokens that it read and wrote for that group."""

    explanation: str
    tokens: int


@dataclass(kw_only=True)
class Rollouts:
    """One generated batch. A sequence has an entry for each of this rank's rollouts, and `gathered` gives all ranks'.

    Attributes:
        needs: The signals to collect.
        rows: The data set's rows, as they were before TRL added to them.
        logs_signals: Keep the log-probs for the rollout log, if generation gives them.
        entropy_temperature: If set, keep each rollout's mean entropy over the whole vocabulary, for TRL's metric.
        uncertainty, logprobs, entropies, embeddings: None until generation or one more pass has given them.
        prompts: With anything that an environment's `reset` added.
        completions: As TRL gives them to reward functions.
        texts: Exactly what the policy wrote.
        turns, last_observations: Only if `needs` has "turns".
        turn_scores: By a reward function's name, the list that it gave for the rollout's turns, if it did.
        notes: By a judge's name, its note.
        scores: [all ranks' rollouts, reward functions], with NaN where a function gave None.
        turn_rewards: The weighted reward of each turn. Only if `needs` has "turns".
        wanted: [groups]: true for the groups that are embedded and have their answers compared.
        output: TRL's tensors for this rank's loss.
    """

    # These are known before generation.
    group_size: int
    needs: frozenset[str] = frozenset()
    rows: Sequence[Row] = ()
    source_column: str | None = None
    logs_signals: bool = False
    entropy_temperature: float | None = None

    # Generation fills these in, in trainers/signals/collector.py.
    tokens: Sequence[TokenRollout] = ()
    uncertainty: list[float] | None = None
    logprobs: list[float] | None = None
    entropies: list[float] | None = None
    embeddings: Tensor | None = None

    # `decode` fills these in.
    prompts: Sequence[Text] = ()
    golds: Sequence[Any] = ()
    sources: Sequence[str] | None = None
    completions: Sequence[Text] = ()
    texts: Sequence[str] = ()
    lengths: Sequence[int] = ()
    is_cut_off: Sequence[bool] = ()
    turn_counts: Sequence[int] = ()
    turns: Sequence[Sequence[Turn]] = ()
    last_observations: Sequence[str] = ()

    # The reward functions fill these in, in rewards/calling.py.
    turn_scores: Sequence[dict[str, list[float]]] = ()
    notes: Sequence[dict[str, Note]] = ()
    scores: Tensor | None = None

    # Gathering fills these in, in gather.py.
    loss_lengths: Sequence[int] = ()
    readings: Sequence[Reading] = ()
    turn_rewards: Sequence[Sequence[float]] = ()
    wanted: Tensor | None = None
    groups: Groups | None = None
    output: dict[str, Any] = field(default_factory=dict)

    _gathered: dict[str, list[Any]] = field(default_factory=dict, repr=False)

    def decode(
        self,
        rows: Sequence[Row],
        completions: Sequence[Text],
        tokenizer: "PreTrainedTokenizerBase",
        end_ids: Collection[int],
        length_limit: float,
    ) -> None:
        """Takes the prompts, golds and sources from the rows as TRL has them now, and the texts from the tokens."""
        self.prompts = [row["prompt"] for row in rows]
        self.golds = find_golds({name: [row.get(name) for row in rows] for name in GOLD_COLUMNS}, len(rows))
        if self.source_column:
            require_column([self.source_column], rows[0], "source_column")
            self.sources = [str(row[self.source_column]) for row in rows]

        episodes = [rollout.turns for rollout in self.tokens]
        observations, written = zip(*chain(*episodes), strict=True)
        turn_texts = decode_completions(tokenizer, observations, written, end_ids)
        self.completions = completions
        texts = map(joined_turns, _split_like(episodes, turn_texts))
        self.texts = list(map(with_parsed_parts, texts, completions))
        self.lengths = [sum(rollout.generated) for rollout in self.tokens]
        self.is_cut_off = [
            len(rollout.completion) >= length_limit and rollout.completion[-1] not in end_ids for rollout in self.tokens
        ]
        self.turn_counts = list(map(len, episodes))
        self.turn_scores = [{} for _ in episodes]
        self.notes = [{} for _ in episodes]
        if "turns" in self.needs:
            decode = exact_decoder(tokenizer)
            turns = map(Turn, map(decode, observations), map(str, turn_texts), map(len, written))
            self.turns = _split_like(episodes, turns)
            self.last_observations = [decode(rollout.last_observation) for rollout in self.tokens]

    def read_answers(self, read_answer: AnswerReader) -> None:
        """Reads each rollout's answer. Equal texts for one prompt and gold are read once."""
        known: dict[tuple[str, str, int], Reading] = {}
        readings = []
        for text, gold, prompt, prompt_hash in zip(
            self.texts, self.golds, self.prompts, self.prompt_hashes, strict=True
        ):
            # A gold may be a list, which cannot be hashed.
            key = (text, repr(gold), prompt_hash)
            if key not in known:
                known[key] = read_answer(text, gold, prompt)
            readings.append(known[key])
        self.readings = readings

    def share(self, *names: str) -> None:
        """Sends these fields or properties to all ranks, unless they were sent before. Every rank must call this."""
        names = tuple(name for name in dict.fromkeys(names) if name not in self._gathered)
        if not names:
            return
        count = len(self.texts)
        own = [getattr(self, name) or [None] * count for name in names]
        by_rank = gather([own])
        for name, parts in zip(names, zip(*by_rank, strict=True), strict=True):
            self._gathered[name] = list(chain(*parts))
            if len(self._gathered[name]) != count * world_size():
                raise RuntimeError(
                    f"{world_size()} rank(s) hold {len(self._gathered[name])} rollouts, {count} of them here. Every "
                    "rank must hold an equal share of the batch."
                )

    def gathered(self, name: str) -> list[Any]:
        """A shared field or property for all ranks' rollouts. It is None for those of a rank that lacks it."""
        return self._gathered[name]

    @property
    def places(self) -> range:
        """Where this rank's rollouts stand among all."""
        return range(rank() * len(self.texts), (rank() + 1) * len(self.texts))

    # The properties below are small stand-ins for what would be costly to send to other ranks.

    @cached_property
    def prompt_hashes(self) -> list[int]:
        return [text_key(_WITHOUT_IMAGES.encode(prompt)) for prompt in self.prompts]

    @property
    def text_keys(self) -> list[int]:
        return list(map(text_key, self.texts))

    @property
    def token_hashes(self) -> list[int]:
        return list(map(hash, self.tokens))

    @property
    def prompt_keys(self) -> list[str]:
        return [prompt_key({**row, "prompt": prompt}) for row, prompt in zip(self.rows, self.prompts, strict=True)]

    @property
    def prompt_texts(self) -> list[str]:
        return list(map(prompt_as_text, self.prompts))

    @property
    def gold_texts(self) -> list[str | None]:
        return [None if gold is None else gold_as_text(gold) for gold in self.golds]

    @property
    def group_rows(self) -> list[Row | None]:
        """The row of each rollout that is the first of its group."""
        return [None if place % self.group_size else row for place, row in zip(self.places, self.rows, strict=True)]


@dataclass(frozen=True)
class Sampled:
    """All that was generated for one update, which is one batch unless dynamic sampling draws more.

    Attributes:
        trained: The numbers of the groups to train on, counted through all rounds.
        output, groups: As in `Rollouts`, for those groups.
    """

    rounds: list[Rollouts]
    trained: list[int]
    output: dict[str, Any]
    groups: Groups

    @classmethod
    def of(cls, only: Rollouts) -> Self:
        groups = groups_of(only)
        return cls([only], list(range(len(groups.rewards))), only.output, groups)

    def spread(self, values: Tensor, filler: float) -> Tensor:
        """From values for the trained groups to values for all sampled groups."""
        everything = values.new_full((len(self.rounds) * len(values), *values.shape[1:]), filler)
        everything[self.trained] = values
        return everything


def groups_of(rollouts: Rollouts) -> Groups:
    assert rollouts.groups is not None, "the batch has not been gathered yet"
    return rollouts.groups


def prompt_key(row: Row) -> str:
    """A hash of a row's prompt and images, which is the same in any process."""

    def content(image: object) -> str:
        data = image.tobytes() if hasattr(image, "tobytes") else repr(image).encode()
        return hashlib.sha256(data).hexdigest()

    text = json.dumps([row.get(name) for name in _PROMPT_COLUMNS], sort_keys=True, default=content)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _split_like(episodes: Sequence[Sized], values: Iterable[T]) -> list[list[T]]:
    stream = iter(values)
    return [list(islice(stream, len(episode))) for episode in episodes]
