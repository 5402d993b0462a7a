"""This rank's rollouts, and what the trainer learns of them while TRL generates and scores a batch."""

from collections.abc import Collection, Iterable, Mapping, Sequence, Sized
from dataclasses import dataclass, field
from itertools import chain, groupby, islice
from typing import Any, Self, TypeVar

from torch import Tensor

from .._utils.errors import require_column
from .._utils.names import as_list
from ..answers.golds import GOLD_COLUMNS
from ..answers.transcript import decode_completions, exact_decoder, joined_turns, with_parsed_parts
from ..methods import Groups, Turn
from ..rewards.inputs import ExactText, find_golds
from ..rollouts.gather import LocalRollouts

T = TypeVar("T")


@dataclass(frozen=True)
class TokenRollout:
    """One rollout. `generated` is false for completion tokens that a tool or the environment supplied."""

    prompt: tuple[int, ...]
    completion: tuple[int, ...]
    generated: tuple[bool, ...]

    @classmethod
    def of(cls, prompt: Sequence[int], completion: Sequence[int], tool_mask: Sequence[int] | None) -> Self:
        generated = (True,) * len(completion) if tool_mask is None else tuple(map(bool, tool_mask))
        return cls(tuple(map(int, prompt)), tuple(map(int, completion)), generated)

    @property
    def turns(self) -> list[tuple[tuple[int, ...], tuple[int, ...]]]:
        """For each run of generated tokens, the tokens just before it and its own. There is at least one."""
        if all(self.generated):
            return [(self.prompt, self.completion)]
        turns, before, start = [], self.prompt, 0
        for is_generated, run in groupby(self.generated):
            ids = self.completion[start : (start := start + len(list(run)))]
            turns += [(before, ids)] * is_generated
            before = () if is_generated else before + ids
        return turns or [(before, ())]

    @property
    def last_observation(self) -> tuple[int, ...]:
        """The tokens after the last turn."""
        return self.completion[len(self.generated) - self.generated[::-1].index(True) :] if any(self.generated) else ()


@dataclass
class GenerationBatch:
    """`per_function` and `wanted` cover all ranks. The other fields cover this rank.

    Attributes:
        needs: The signals to collect.
        rows: The data set's rows, as they were before TRL added to them.
        logs_signals: Keep the log-probs for the rollout log, if generation gives them.
        entropy_temperature: If set, keep each rollout's mean entropy over the whole vocabulary, for TRL's metric.
        uncertainty, logprobs, embeddings, entropies: As read during generation, or None if it did not give them.
        exact: What the reward functions get. Through it they fill in `turn_scores`.
        metrics: Those of the group rewards, over all ranks.
        turns, last_observations: Only if `needs` has "turns".
        per_function: [rollouts, reward functions], with NaN where a function returned None.
        wanted: [groups]: true for the groups that are embedded and have their answers compared.
    """

    needs: frozenset[str]
    rows: Sequence[Mapping[str, Any]] = ()
    logs_signals: bool = False
    source_column: str | None = None
    entropy_temperature: float | None = None
    rollouts: Sequence[TokenRollout] = ()
    uncertainty: list[float] | None = None
    logprobs: list[float] | None = None
    embeddings: Tensor | None = None
    entropies: list[float] | None = None
    prompts: Sequence[Any] = ()
    texts: Sequence[str] = ()
    sources: Sequence[str] | None = None
    metrics: Mapping[str, float] = field(default_factory=dict)
    exact: Sequence[ExactText] = ()
    turns: Sequence[Sequence[Turn]] = ()
    turn_scores: Sequence[dict[str, list[float]]] = ()
    last_observations: Sequence[str] = ()
    loss_lengths: Sequence[int] = ()
    has_end_token: Sequence[bool] = ()
    golds: Sequence[Any] = ()
    per_function: Tensor | None = None
    wanted: Tensor | None = None

    @property
    def lengths(self) -> list[int]:
        return [sum(rollout.generated) for rollout in self.rollouts]

    def local_rollouts(self, **signals: Any) -> LocalRollouts:
        """`signals` are the fields that take a model."""
        shared = ("prompts", "texts", "golds", "rows", "lengths", "loss_lengths", "sources", "turns", "turn_scores")
        fingerprints = list(map(hash, self.rollouts))
        return LocalRollouts(**{name: getattr(self, name) for name in shared}, fingerprints=fingerprints, **signals)

    def read_rows(
        self, rows: Sequence[Mapping[str, Any]], completions: Sequence[Any], tokenizer: Any, end_ids: Collection[int]
    ) -> None:
        """Takes the prompts and golds from the rows, and decodes what the policy wrote. `completions` are TRL's."""
        self.prompts = [row.get("prompt") for row in rows]
        self.golds = find_golds({name: [row.get(name) for row in rows] for name in GOLD_COLUMNS}, len(rows))
        episodes = [rollout.turns for rollout in self.rollouts]
        before, written = zip(*chain(*episodes), strict=True)
        texts = decode_completions(tokenizer, before, written, end_ids)
        self.texts = list(map(with_parsed_parts, map(joined_turns, _split_like(episodes, texts)), completions))
        self.has_end_token = [any(last in end_ids for last in rollout.completion[-1:]) for rollout in self.rollouts]
        self.turn_scores = [{} for _ in episodes]
        if self.source_column:
            require_column([self.source_column], rows[0], "source_column")
            self.sources = [str(row[self.source_column]) for row in rows]
        places: list[Any] = [self.turn_scores, [{} for _ in episodes], self.sources or [None] * len(rows)]
        self.exact = list(map(ExactText, self.texts, completions, map(len, episodes), *places))
        if "turns" in self.needs:
            decode = exact_decoder(tokenizer)
            self.turns = _split_like(episodes, map(Turn, map(decode, before), map(str, texts), map(len, written)))
            self.last_observations = [decode(rollout.last_observation) for rollout in self.rollouts]


def _split_like(episodes: Sequence[Sized], values: Iterable[T]) -> list[list[T]]:
    stream = iter(values)
    return [list(islice(stream, len(episode))) for episode in episodes]


@dataclass(frozen=True)
class Round:
    """One generated batch. `output` is TRL's tensors for this rank, and `groups` covers all ranks."""

    batch: GenerationBatch
    output: dict[str, Any]
    groups: Groups


@dataclass(frozen=True)
class Sampled:
    """All that was generated for one update, which is one round unless dynamic sampling draws more.

    Attributes:
        trained: The numbers of the groups to train on, counted through all rounds.
        output, groups: As in a `Round`, for those groups.
    """

    rounds: list[Round]
    trained: list[int]
    output: dict[str, Any]
    groups: Groups

    @classmethod
    def of(cls, only: Round) -> Self:
        return cls([only], list(range(len(only.groups.rewards))), only.output, only.groups)

    def spread(self, values: Tensor, filler: float) -> Tensor:
        """From values for the trained groups to values for all sampled groups."""
        everything = values.new_full((len(self.rounds) * len(values), *values.shape[1:]), filler)
        everything[self.trained] = values
        return everything


def without_padding(rollout: TokenRollout, tokenizer: Any, generation_kwargs: Mapping[str, Any]) -> TokenRollout:
    """TRL ends a completion only at its own end tokens, so one that `generation_kwargs` stopped still has padding."""
    length = len(rollout.completion)
    while length > 1 and rollout.completion[length - 1] == tokenizer.pad_token_id:
        length -= 1
    if length == len(rollout.completion):
        return rollout
    kept = rollout.completion[:length]
    stop_ids, stop_strings = (as_list(generation_kwargs.get(key)) for key in ("eos_token_id", "stop_strings"))
    if kept[-1] in stop_ids or any(stop and stop in tokenizer.decode(kept) for stop in stop_strings):
        return TokenRollout(rollout.prompt, kept, rollout.generated[:length])
    return rollout
