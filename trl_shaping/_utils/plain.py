"""Settings as data that JSON can hold, also where a setting is a Python object."""

import inspect
import os
import zlib
from collections.abc import Mapping, Set
from contextlib import suppress
from dataclasses import fields, is_dataclass
from functools import partial
from typing import Any

import torch

from .secrets import without_secrets


def as_plain(value: Any, depth: int = 3) -> Any:
    """An object becomes a mapping of its dotted name and its settings, down to `depth` objects within each other."""
    # A NumPy scalar has an empty shape.
    if getattr(value, "shape", None) == ():
        return value.item()
    if isinstance(value, str | int | float | None):
        return value
    if isinstance(value, os.PathLike | torch.dtype | torch.device):
        return str(value)
    if isinstance(value, Mapping):
        return {str(key): as_plain(part, depth) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return [as_plain(part, depth) for part in value]
    if isinstance(value, partial):
        described = as_plain(value.func, depth) | as_plain(value.keywords, depth)
        if value.args and depth:
            described["value_checksum"] = _checksum(as_plain(value.args, depth))
        return described
    return _described(value, depth)


def _described(value: object, depth: int) -> dict[str, Any]:
    is_definition = inspect.isclass(value) or inspect.isroutine(value)
    definition: Any = value if is_definition else type(value)
    settings = {}
    if depth and not is_definition:
        settings = as_plain(_state(value), depth - 1)
    if depth and not settings and (content := _content(value)):
        settings = {"value_checksum": _checksum(content)}
    described = {"name": f"{definition.__module__}.{definition.__qualname__}"} | settings
    # A notebook's cell can be edited and run again, and the new code keeps the old name.
    if definition.__module__ == "__main__":
        described["source_checksum"] = _source_checksum(definition)
    return described


def _state(value: object) -> dict[str, Any]:
    """The object's attributes. A dataclass leaves out those that have their default."""
    if is_dataclass(value):
        changed = {}
        for declared in fields(value):
            part = getattr(value, declared.name)
            if part is not declared.default:
                changed[declared.name] = part
        return changed
    with suppress(TypeError):
        state = value.__getstate__()
        if isinstance(state, dict):
            return state
    return {}


def _content(value: object) -> Any:
    """What tells apart two objects that have no attributes to show.

    That is a function's captured numbers and texts, or the content of a set, an array or a pattern.
    """
    if inspect.isfunction(value):
        captured = inspect.getclosurevars(value).nonlocals
        return {name: part for name, part in captured.items() if isinstance(part, str | int | float)}
    if isinstance(value, Set):
        return sorted(map(repr, value))
    if inspect.isclass(value) or inspect.isroutine(value) or is_dataclass(value) or " at 0x" in repr(value):
        return None
    return value.tolist() if hasattr(value, "tolist") else repr(value)


def _checksum(content: object) -> int:
    return zlib.crc32(repr(without_secrets(content)).encode())


def _source_checksum(definition: Any) -> int:
    """Reads a class one function at a time, because `inspect` cannot find a class that a notebook defined."""
    parts = []
    for member in vars(definition).values() if inspect.isclass(definition) else [definition]:
        if isinstance(member, int | float):
            parts.append(repr(member))
        with suppress(OSError, TypeError):
            parts.append(inspect.getsource(member))
    return zlib.crc32("".join(parts).encode())
