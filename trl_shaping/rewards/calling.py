"""The one place where a trainer's reward functions are called. TRL starts each call, with its own arguments."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch

from .._utils.errors import InputError
from .._utils.ranks import gather
from ..rollouts.groups import Groups
from ..rollouts.record import Rollouts
from .attributes import is_group_reward, is_plain_function
from .entries import RewardEntry
from .inputs import EXACT_TEXT, GROUP_SIZE, ExactText
from .results import Score, checked_scores, totals

Columns = dict[str, list[Any]]  # a reward function's arguments that have a value for each rollout


class RewardCalls:
    """Calls each entry on its part of one batch, checks what it returns, and keeps its turns' scores in the record.

    Attributes:
        extra_columns: What functions that saw only a part of the batch gave to `log_extra`, in this rank's rows.
    """

    def __init__(self, rollouts: Rollouts) -> None:
        self._rollouts = rollouts
        self._everyones_columns: Columns | None = None
        self.extra_columns: Columns = {}

    def for_trl(self, entry: RewardEntry) -> Any:
        """What takes the place of the entry's function while TRL scores the batch."""
        if isinstance(entry.function, torch.nn.Module):
            return entry.function
        return partial(self._call if is_plain_function(entry.function) else self._call_async, entry)

    def _call(self, entry: RewardEntry, /, **kwargs: Any) -> list[float | None]:
        # Every rank makes these calls in the same order, so they may exchange rollouts. Async calls cannot.
        spans_ranks = is_group_reward(entry.function) and len(self._rollouts.texts) % self._rollouts.group_size != 0
        call = self._on_whole_groups(entry, kwargs) if spans_ranks else self._on_own_rollouts(entry, kwargs)
        results = call.results(entry.function(**call.arguments) if call.places else [])
        return self._own_totals(entry, gather(results) if spans_ranks else results)

    async def _call_async(self, entry: RewardEntry, /, **kwargs: Any) -> list[float | None]:
        call = self._on_own_rollouts(entry, kwargs)
        return self._own_totals(entry, call.results(await entry.function(**call.arguments) if call.places else []))

    def _on_own_rollouts(self, entry: RewardEntry, kwargs: dict[str, Any]) -> "_Call":
        rollouts = self._rollouts
        arguments = kwargs | {EXACT_TEXT: list(map(ExactText, rollouts.texts, rollouts.completions))}
        if is_group_reward(entry.function):
            arguments[GROUP_SIZE] = rollouts.group_size
        if entry.sources is None:
            return _Call(entry, rollouts.places, arguments, is_partial=False)
        rows = [row for row, source in enumerate(rollouts.sources or ()) if entry.serves(source)]
        arguments |= _chosen(self._columns_in(arguments), rows)
        return _Call(entry, [rollouts.places[row] for row in rows], arguments, is_partial=True)

    def _on_whole_groups(self, entry: RewardEntry, kwargs: dict[str, Any]) -> "_Call":
        """A group that spans ranks is scored by the rank that has its first rollout."""
        rollouts = self._rollouts
        size = rollouts.group_size
        arguments = {name: value for name, value in kwargs.items() if name != "environments"}  # they cannot be sent
        if self._everyones_columns is None:
            rollouts.share("texts", "sources")
            by_rank = gather([self._columns_in(arguments)])
            columns = {name: [value for part in by_rank for value in part[name]] for name in by_rank[0]}
            columns[EXACT_TEXT] = list(map(ExactText, rollouts.everyones("texts"), columns["completions"]))
            self._everyones_columns = columns
        sources = rollouts.everyones("sources")
        firsts = [place for place in rollouts.places if place % size == 0 and entry.serves(sources[place])]
        places = [first + offset for first in firsts for offset in range(size)]
        arguments |= _chosen(self._everyones_columns, places) | {GROUP_SIZE: size}
        return _Call(entry, places, arguments, is_partial=True)

    def _columns_in(self, arguments: Mapping[str, Any]) -> Columns:
        count = len(self._rollouts.texts)
        return {name: value for name, value in arguments.items() if isinstance(value, list) and len(value) == count}

    def _own_totals(self, entry: RewardEntry, results: Sequence["_Result"]) -> list[float | None]:
        """For each of this rank's rollouts. One that the function did not see gets None."""
        rollouts = self._rollouts
        scores: list[Score] = [None] * len(rollouts.texts)
        for place, score, extras in results:
            if place not in rollouts.places:
                continue
            row = place - rollouts.places.start
            scores[row] = score
            for column, value in extras.items():
                self.extra_columns.setdefault(column, [None] * len(scores))[row] = value
            if isinstance(score, list):
                if len(score) > rollouts.turn_counts[row]:
                    raise InputError(
                        f"The reward function '{entry.name}' returned {len(score)} rewards for a rollout of "
                        f"{rollouts.turn_counts[row]} turn(s)."
                    )
                rollouts.turn_scores[row][entry.name] = score
        return totals(scores)


_Result = tuple[int, Score, dict[str, Any]]  # a rollout's place, its score, and its values for `log_extra`


class _Call:
    """One call of a function, on the rollouts at these places among all ranks'."""

    def __init__(self, entry: RewardEntry, places: Sequence[int], arguments: dict[str, Any], is_partial: bool) -> None:
        self.places = places
        self.arguments = arguments
        self._name = entry.name
        self._extras: Columns = defaultdict(list)
        if is_partial and "log_extra" in arguments:  # TRL would put the values on the first rows of its batch
            arguments["log_extra"] = lambda column, values: self._extras[column].extend(values)

    def results(self, returned: Any) -> list[_Result]:
        scores = checked_scores(self._name, returned, len(self.places))
        for column, values in self._extras.items():
            if len(values) != len(scores):
                raise InputError(
                    f"The reward function '{self._name}' logged {len(values)} values of '{column}' for "
                    f"{len(scores)} completions."
                )
        return [
            (place, scores[row], {column: values[row] for column, values in self._extras.items()})
            for row, place in enumerate(self.places)
        ]


def log_unscored_groups(entries: Sequence[RewardEntry], groups: Groups) -> None:
    """For each group reward, the share of its groups to which it gave only None."""
    sources: Sequence[str | None] = groups.sources or [None] * len(groups.rewards)
    for entry in entries:
        if is_group_reward(entry.function):
            is_unscored = groups.rewards_by_function[entry.name].isnan().all(1)
            groups.log(f"rewards/{entry.name}/unscored_groups", is_unscored[list(map(entry.serves, sources))])


def _chosen(columns: Columns, rows: Sequence[int]) -> Columns:
    return {name: [values[row] for row in rows] for name, values in columns.items()}
