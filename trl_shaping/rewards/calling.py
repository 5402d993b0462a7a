"""The one place where a trainer's reward functions are called. TRL starts each call, with its own arguments."""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from .._utils.devices import on_host
from .._utils.errors import InputError
from .._utils.ranks import gather
from ..rollouts.correctness import SHAPED
from ..rollouts.groups import Groups
from ..rollouts.record import Note, Rollouts
from .attributes import attribute_of, is_group_reward, is_plain_function
from .entries import RewardEntry
from .inputs import EXACT_TEXT, GROUP_SIZE, KEEP_NOTES, ExactText
from .results import Score, checked_scores, totals

# These are the arguments of a reward function that have a value for each rollout.
Columns = dict[str, list[Any]]
Totals = list[float | None]


class RewardCalls:
    """Calls each entry on its part of one batch, and then checks, clips and gates what it returns.

    An entry is known by its place, and a gate must be called before what it gates. Scores for turns, and a judge's
    notes, go into the record.

    Args:
        gates: For the place of each gated entry, that of its gate.

    Attributes:
        extra_columns: What functions that saw only a part of the batch gave to `log_extra`, in this rank's rows.
        totals: By place, the values of the entries that have been called.
    """

    def __init__(self, rollouts: Rollouts, entries: Sequence[RewardEntry], gates: Mapping[int, int]) -> None:
        self._rollouts = rollouts
        self._entries = entries
        self._gates = gates
        self._gathered_columns: Columns | None = None
        self.extra_columns: Columns = {}
        self.totals: dict[int, Totals] = {}

    def for_trl(self, place: int, loop: asyncio.AbstractEventLoop | None) -> Callable[..., Totals | Awaitable[Totals]]:
        """What takes the place of the entry's function. TRL starts its async functions last, and on `loop`."""
        if is_plain_function(self._entries[place].function):
            return partial(self.call, place)
        if place not in self._gates.values():
            return partial(self.call_async, place)

        def waited_for(**kwargs: object) -> Totals:
            assert loop is not None
            return asyncio.run_coroutine_threadsafe(self.call_async(place, **kwargs), loop).result()

        return waited_for

    def call(self, place: int, /, **kwargs: object) -> Totals:
        # Every rank makes these calls in the same order, so they may exchange rollouts. Async calls cannot.
        function = self._entries[place].function
        spans_ranks = is_group_reward(function) and len(self._rollouts.texts) % self._rollouts.group_size != 0
        call = self._on_whole_groups(place, kwargs) if spans_ranks else self._on_own_rollouts(place, kwargs)
        results = call.results(function(**call.arguments) if call.places else [])
        return self._finish(place, gather(results) if spans_ranks else results)

    async def call_async(self, place: int, /, **kwargs: object) -> Totals:
        call = self._on_own_rollouts(place, kwargs)
        returned = await self._entries[place].function(**call.arguments) if call.places else []
        return self._finish(place, call.results(returned))

    def _is_served(self, place: int) -> list[bool]:
        """For each of this rank's rollouts, whether it is of one of the entry's sources."""
        sources: Sequence[str | None] = self._rollouts.sources or [None] * len(self._rollouts.texts)
        return list(map(self._entries[place].serves, sources))

    def _is_wanted(self, place: int) -> list[bool]:
        """For each of this rank's rollouts, whether the function's own value counts."""
        gate = self._entries[place].gate
        if gate is None:
            return self._is_served(place)
        rows = zip(self._is_served(place), self.totals[self._gates[place]], strict=True)
        return [is_served and gate.is_open(value) for is_served, value in rows]

    def _on_own_rollouts(self, place: int, kwargs: dict[str, Any]) -> "_Call":
        entry = self._entries[place]
        rollouts = self._rollouts
        arguments = kwargs | {EXACT_TEXT: list(map(ExactText, rollouts.texts, rollouts.completions))}
        if is_group_reward(entry.function):
            arguments[GROUP_SIZE] = rollouts.group_size
        if (entry.sources is None and entry.gate is None) or _needs_whole_batch(entry):
            return _Call(entry, rollouts.places, arguments, is_partial=False)
        size = rollouts.group_size if is_group_reward(entry.function) else 1
        rows = _rows_of_wanted_groups(self._is_wanted(place), size)
        arguments |= _chosen(self._columns_in(arguments), rows)
        return _Call(entry, [rollouts.places[row] for row in rows], arguments, is_partial=True)

    def _on_whole_groups(self, place: int, kwargs: dict[str, Any]) -> "_Call":
        """A group that spans ranks is scored by the rank that has its first rollout."""
        rollouts = self._rollouts
        size = rollouts.group_size
        # An environment cannot be sent to another rank.
        arguments = {name: value for name, value in kwargs.items() if name != "environments"}
        if self._gathered_columns is None:
            rollouts.share("texts")
            by_rank = gather([on_host(self._columns_in(arguments))])
            columns: Columns = defaultdict(list)
            for part in by_rank:
                for name, values in part.items():
                    columns[name] += values
            columns[EXACT_TEXT] = list(map(ExactText, rollouts.gathered("texts"), columns["completions"]))
            self._gathered_columns = columns
        wanted = _rows_of_wanted_groups(gather(self._is_wanted(place)), size)
        rows = [row for row in wanted if row - row % size in rollouts.places]
        arguments |= _chosen(self._gathered_columns, rows) | {GROUP_SIZE: size}
        return _Call(self._entries[place], rows, arguments, is_partial=True)

    def _columns_in(self, arguments: Mapping[str, object]) -> Columns:
        count = len(self._rollouts.texts)
        return {name: value for name, value in arguments.items() if isinstance(value, list) and len(value) == count}

    def _finish(self, place: int, results: Sequence["_Result"]) -> Totals:
        """A value for each of this rank's rollouts. One of another source gets None."""
        entry = self._entries[place]
        rollouts = self._rollouts
        is_wanted = self._is_wanted(place)
        otherwise = entry.gate.otherwise if entry.gate else None
        scores: list[Score] = [otherwise if is_served else None for is_served in self._is_served(place)]
        for result in results:
            if result.place not in rollouts.places:
                continue
            row = result.place - rollouts.places.start
            for column, value in result.extras.items():
                self.extra_columns.setdefault(column, [None] * len(scores))[row] = value
            if result.note:
                rollouts.notes[row][entry.name] = result.note
            if not is_wanted[row]:
                continue
            score = _clipped(result.score, entry.clip)
            scores[row] = score
            if isinstance(score, list) and rollouts.turn_counts:
                if len(score) > rollouts.turn_counts[row]:
                    raise InputError(
                        f"The reward function '{entry.name}' returned {len(score)} rewards for a rollout of "
                        f"{rollouts.turn_counts[row]} turn(s). To pay tool calls, use TurnRewards."
                    )
                rollouts.turn_scores[row][entry.name] = score
        self.totals[place] = totals(scores)
        return self.totals[place]


class _Result(NamedTuple):
    """`place` is the rollout's among all ranks', and `extras` has its values for `log_extra`."""

    place: int
    score: Score
    extras: dict[str, Any]
    note: Note | None


class _Call:
    """One call of a function, on the rollouts at these places among all ranks'."""

    def __init__(self, entry: RewardEntry, places: Sequence[int], arguments: dict[str, Any], is_partial: bool) -> None:
        self.places = places
        self.arguments = arguments
        self._name = entry.name
        self._extras: Columns = defaultdict(list)
        self._notes: list[Note | None] = []
        # TRL would put the values on the first rows of its batch, and not on these.
        if is_partial and "log_extra" in arguments:
            arguments["log_extra"] = lambda column, values: self._extras[column].extend(values)
        if GROUP_SIZE in arguments:
            arguments[KEEP_NOTES] = self._notes.extend

    def results(self, returned: object) -> list[_Result]:
        scores = checked_scores(self._name, returned, len(self.places))
        for column, values in self._extras.items():
            if len(values) != len(scores):
                raise InputError(
                    f"The reward function '{self._name}' logged {len(values)} values of '{column}' for "
                    f"{len(scores)} completions."
                )
        # A decorator may have called the judge on other rollouts than it was given.
        notes = self._notes if len(self._notes) == len(scores) else [None] * len(scores)
        results = []
        for row, place in enumerate(self.places):
            extras = {column: values[row] for column, values in self._extras.items()}
            results.append(_Result(place, scores[row], extras, notes[row]))
        return results


def log_group_rewards(entries: Sequence[RewardEntry], rollouts: Rollouts, groups: Groups) -> None:
    """For each group reward, the share of its groups to which it gave only None, and a judge's tokens."""
    sources: Sequence[str | None] = groups.sources or [None] * len(groups.rewards)
    for entry in entries:
        if not is_group_reward(entry.function):
            continue
        is_unscored = groups.rewards_by_function[entry.name].isnan().all(1)
        groups.log(f"rewards/{entry.name}/unscored_groups", is_unscored[list(map(entry.serves, sources))])
        tokens = judged_tokens(rollouts, entry.name)
        if tokens:
            groups.log(f"rewards/{entry.name}/tokens", tokens)


def judged_tokens(rollouts: Rollouts, name: str) -> int:
    """The tokens that the judge of this name read and wrote for the whole batch. Every rank must call this."""
    rollouts.share("notes")
    return sum(notes[name].tokens for notes in rollouts.gathered("notes")[:: rollouts.group_size] if name in notes)


def _needs_whole_batch(entry: RewardEntry) -> bool:
    """Such a reward talks to the other ranks itself, so it is called on every rollout and gated afterwards."""
    return attribute_of(entry.function, "reward_role") == SHAPED or bool(attribute_of(entry.function, "is_sharded"))


def _rows_of_wanted_groups(is_wanted: Sequence[bool], size: int) -> list[int]:
    rows: list[int] = []
    for start in range(0, len(is_wanted), size):
        if any(is_wanted[start : start + size]):
            rows += range(start, start + size)
    return rows


def _clipped(score: Score, limits: tuple[float, float] | None) -> Score:
    if score is None or limits is None:
        return score
    low, high = limits
    if isinstance(score, list):
        return [min(max(value, low), high) for value in score]
    return min(max(score, low), high)


def _chosen(columns: Columns, rows: Sequence[int]) -> Columns:
    return {name: [values[row] for row in rows] for name, values in columns.items()}
