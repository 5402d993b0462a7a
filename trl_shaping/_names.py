"""Names that users type: finding what they mean, and saying what is wrong with them."""

import difflib
import importlib
import inspect
import os
import re
import sys
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import field
from typing import Any


class InputError(ValueError):
    """A fault in a setting or in data. The command line prints its message without a traceback."""


def setting(default: Any, help: str) -> Any:
    """A dataclass field that is also a config key and a flag."""
    return field(default=default, metadata={"help": help})


def suggest(name: object, known: Iterable[str]) -> str:
    """A sentence with the nearest known name, or with all of them if they are few."""
    by_lower_case = {option.lower(): option for option in known}
    nearest = difflib.get_close_matches(str(name).lower(), by_lower_case, n=1)
    if nearest:
        return f"Did you mean '{by_lower_case[nearest[0]]}'?"
    if 0 < len(by_lower_case) <= 15:
        return f"Choose from: {', '.join(by_lower_case.values())}."
    return ""


def require_known(kind: str, name: object, known: Collection[str]) -> None:
    if not isinstance(name, str) or name not in known:
        raise InputError(f"Unknown {kind} '{name}'. {suggest(name, known)}".strip())


def require_positive(kind: type[int] | type[float], *, or_zero: bool = False, **settings: object) -> None:
    for name, value in settings.items():
        is_number = isinstance(value, int | kind) and not isinstance(value, bool)
        if not (is_number and isinstance(value, int | float) and (value > 0 or (or_zero and value == 0))):
            wanted = f"{'whole ' * (kind is int)}number {'of at least' if or_zero else 'above'} 0"
            raise InputError(f"{name} must be a {wanted}, but got {value!r}.")


def numbered(names: Iterable[str]) -> list[str]:
    """With `_2` after the second of a name, and so on."""
    seen: Counter[str] = Counter()
    unique = []
    for name in names:
        seen[name] += 1
        unique.append(name if seen[name] == 1 else f"{name}_{seen[name]}")
    return unique


def file_name(name: str) -> str:
    return re.sub(r"[^\w.-]+", "_", name.lower())


def require_column(names: Collection[str], columns: Collection[str], needed_by: str) -> None:
    """Require at least one of `names` among `columns`."""
    if any(name in columns for name in names):
        return
    wanted = " or ".join(f"'{name}'" for name in names)
    near = [(match, name) for name in names for match in difflib.get_close_matches(name, columns, n=1)]
    hint = f" Is '{near[0][0]}' meant to be '{near[0][1]}'?" if near else ""
    raise InputError(f"{needed_by} needs a column {wanted}, but the data has: {', '.join(columns) or 'none'}.{hint}")


def resolve(kind: str, name: object, built_in: Mapping[str, Any]) -> Any:
    """The built-in object of that name, or the one at that dotted path."""
    if not isinstance(name, str) or "." not in name.strip("."):
        require_known(kind, name, built_in)
        return built_in[str(name)]
    module_name, attribute = name.rsplit(".", 1)
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())  # as `trl grpo` does, so that a module beside the config is found
    try:
        module = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        raise InputError(f"Cannot import the {kind} '{name}': {error}.") from error
    if not hasattr(module, attribute):
        public = [option for option in dir(module) if not option.startswith("_")]
        raise InputError(f"Unknown {kind} '{name}'. {suggest(attribute, public)}".strip())
    return getattr(module, attribute)


def split_entry(kind: str, entry: object) -> tuple[str, dict[str, Any]]:
    """A config entry, `name` or `{name: ..., argument: ...}`, as its name and its arguments."""
    if isinstance(entry, str):
        return entry, {}
    if not isinstance(entry, Mapping) or not isinstance(entry.get("name"), str):
        raise InputError(f"A {kind} is a name, or a mapping with the key 'name', but got {entry!r}.")
    return entry["name"], {key: value for key, value in entry.items() if key != "name"}


def named_parameters(function: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    parameters = inspect.signature(function).parameters
    return {name: p for name, p in parameters.items() if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}


def call_with(name: str, function: Callable[..., Any], arguments: Mapping[str, Any]) -> Any:
    """`function(**arguments)`, with a misspelt or missing argument reported by name."""
    signature = inspect.signature(function)
    if not any(p.kind is p.VAR_KEYWORD for p in signature.parameters.values()):
        for argument in arguments:
            require_known(f"{name} argument", argument, named_parameters(function))
    try:
        signature.bind(**arguments)
    except TypeError as error:
        raise InputError(f"{name}: {error}.") from error
    return function(**arguments)
