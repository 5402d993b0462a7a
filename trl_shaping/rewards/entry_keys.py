"""The keys that any entry of `reward_funcs` may have, beside its name and its function's arguments."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from .._utils.errors import InputError
from .._utils.names import call_with
from ..rollouts.sources import source_names
from .entries import Gate, RewardEntry, Schedule


def with_key(entry: RewardEntry, key: str, value: object) -> RewardEntry:
    if value is None:
        return entry
    try:
        return replace(entry, **_READERS[key](value))
    except InputError as error:
        raise InputError(f"The {key} of {entry.name}{error}") from None


def _weight(value: object) -> dict[str, Any]:
    if not isinstance(value, Mapping):
        wanted = "a finite number, or a mapping of start, end and until"
        return {"weight": _number(value, f" must be {wanted}, but got {value!r}.")}
    numbers = {key: _number(part, f" has {key}={part!r}, which is no finite number.") for key, part in value.items()}
    schedule = _built(Schedule, numbers)
    if not 0 < schedule.until <= 1:
        raise InputError(f" has until={schedule.until:g}. That is a share of the run, above 0 and at most 1.")
    return {"weight": max(schedule.start, schedule.end, key=abs), "schedule": schedule}


def _label(value: object) -> dict[str, Any]:
    # TRL's table of completions has a column for each reward beside these.
    if not isinstance(value, str) or not value.strip() or value in ("step", "prompt", "completion", "advantage"):
        raise InputError(f" must be a text other than step, prompt, completion and advantage, but got {value!r}.")
    return {"label": value}


def _clip(value: object) -> dict[str, Any]:
    fault = f" must be the least and the greatest value, such as [0, 1] or [null, 1], but got {value!r}."
    if not isinstance(value, list | tuple) or len(value) != 2:
        raise InputError(fault)
    low = -math.inf if value[0] in (None, -math.inf) else _number(value[0], fault)
    high = math.inf if value[1] in (None, math.inf) else _number(value[1], fault)
    if low > high:
        raise InputError(fault)
    return {"clip": (low, high)}


def _only_if(value: object) -> dict[str, Any]:
    gate = _built(Gate, value) if isinstance(value, Mapping) else _built(Gate, {"reward": value})
    if not isinstance(gate.reward, str):
        raise InputError(f" must be another reward's label or name, but got {gate.reward!r:.100}.")
    _number(gate.at_least, f" has at_least={gate.at_least!r}, which is no finite number.")
    if gate.otherwise is not None:
        _number(gate.otherwise, f" has otherwise={gate.otherwise!r}, which is neither a finite number nor null.")
    return {"gate": gate}


def _sources(value: object) -> dict[str, Any]:
    try:
        return {"sources": source_names(value)}
    except InputError as error:
        raise InputError(f": {error}") from None


def _built(kind: Callable[..., Any], arguments: Mapping[str, object]) -> Any:
    try:
        return call_with(kind.__name__.lower(), kind, arguments)
    except InputError as error:
        raise InputError(f": {error}") from None


def _number(value: object, fault: str) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not math.isfinite(value):
        raise InputError(fault)
    return float(value)


# Each gives fields of `RewardEntry`. The message of its error goes on from "The <key> of <reward>".
_READERS = {"weight": _weight, "label": _label, "clip": _clip, "only_if": _only_if, "sources": _sources}
ENTRY_KEYS = tuple(_READERS)
