"""One entry of `reward_funcs`."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from graphlib import CycleError, TopologicalSorter
from typing import Any

from .._utils.errors import InputError, suggest
from .._utils.mistakes import Mistakes
from .._utils.names import numbered


@dataclass(frozen=True)
class Gate:
    """Where the entry that `reward` names is under `at_least`, or is None, the gated entry gives `otherwise`."""

    reward: str
    at_least: float = 1.0
    otherwise: float | None = 0.0

    def is_open(self, value: float | None) -> bool:
        return value is not None and value >= self.at_least


@dataclass(frozen=True)
class Schedule:
    """A weight that moves in a line from `start` to `end` over the share `until` of the run, and then stays."""

    start: float
    end: float
    until: float = 1.0

    def at(self, step: int, total_steps: int) -> float:
        progress = min(step / (self.until * max(total_steps, 1)), 1.0)
        return self.start + (self.end - self.start) * progress


@dataclass(frozen=True)
class RewardEntry:
    """A reward with what a config or a trainer says about it. The function itself is never wrapped or changed.

    Attributes:
        function: Anything that TRL takes in `reward_funcs`.
        name: As the user wrote it, and in a trainer the name in TRL's logs.
        weight: None if the entry gives none. With a schedule it is the end that is further from 0.
        sources: The sources of data that it scores. None stands for all.
        clip: The least and the greatest value.
    """

    function: Any
    name: str
    weight: float | None = None
    sources: frozenset[str] | None = None
    label: str | None = None
    clip: tuple[float, float] | None = None
    gate: Gate | None = None
    schedule: Schedule | None = None

    def serves(self, source: str | None) -> bool:
        return self.sources is None or source in self.sources

    def weight_at(self, step: int, total_steps: int) -> float:
        if self.schedule:
            return self.schedule.at(step, total_steps)
        return 1.0 if self.weight is None else self.weight


def reward_name(reward: Any) -> str:
    """The name that TRL logs it by."""
    while isinstance(reward, partial):
        reward = reward.func
    if is_reward_model(reward):
        path = reward if isinstance(reward, str) else reward.config.name_or_path
        return str(path).rstrip("/").rpartition("/")[2]
    return str(getattr(reward, "__name__", type(reward).__name__))


def is_reward_model(reward: object) -> bool:
    """To TRL, a string names a sequence classifier."""
    return isinstance(reward, str) or (hasattr(reward, "forward") and hasattr(reward, "config"))


def logged_names(entries: Sequence[RewardEntry], names: Sequence[str]) -> list[str]:
    """Each entry's label, or else its name among `names`. Those may go on past the entries, with rewards that TRL adds.

    TRL would merge the logs of equal names, so a repeated name gets a number.
    """
    labels = {place: entry.label for place, entry in enumerate(entries) if entry.label}
    unlabelled = [name for place, name in enumerate(names) if place not in labels]
    unique = iter(numbered([*labels.values(), *unlabelled])[len(labels) :])
    return [labels.get(place) or next(unique) for place in range(len(names))]


def gate_places(entries: Sequence[RewardEntry]) -> dict[int, int]:
    """For the place of each gated entry, that of its gate. It refuses a repeated label, an unknown one, and a cycle."""
    mistakes = Mistakes()
    labels = [entry.label for entry in entries if entry.label]
    for label in labels:
        if labels.count(label) > 1:
            mistakes.messages.append(f"Two rewards have the label '{label}'.")
    places = {}
    for place, entry in enumerate(entries):
        if entry.gate:
            with mistakes.noted():
                places[place] = _place_of(entry.gate.reward, entries, entry.label or entry.name)
    try:
        calling_order(places, len(entries))
    except CycleError as error:
        cycle = [entries[place].label or entries[place].name for place in reversed(error.args[1])]
        mistakes.messages.append(f"These rewards wait for each other in a cycle: {' only if '.join(cycle)}.")
    mistakes.raise_any()
    return places


def calling_order(gates: dict[int, int], count: int) -> list[int]:
    """The places of `count` entries, with each gate before what it gates. With no gate they stay in their order."""
    graph = {place: [gates[place]] if place in gates else [] for place in range(count)}
    return list(TopologicalSorter(graph).static_order())


def _place_of(name: str, entries: Sequence[RewardEntry], gated: str) -> int:
    """A label comes first. Failing that, a reward is known by the name in its entry, or by the one in the logs."""
    matches = [place for place, entry in enumerate(entries) if entry.label == name]
    if not matches:
        matches = [place for place, entry in enumerate(entries) if name in (entry.name, reward_name(entry.function))]
    if len(matches) > 1:
        raise InputError(f"The only_if of {gated} names '{name}', which several rewards are. Give one a label.")
    if not matches:
        hint = suggest(name, [entry.label or entry.name for entry in entries])
        raise InputError(f"The only_if of {gated} names '{name}', which is no reward's label or name. {hint}".strip())
    return matches[0]


def no_reward(completions: Sequence[object], **kwargs: object) -> list[float]:
    """TRL needs a reward function, also where a method makes the rewards."""
    return [0.0] * len(completions)
