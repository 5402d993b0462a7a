"""From the names and entries of a config to the objects that they stand for."""

import importlib
import inspect
import os
import re
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from .errors import InputError, require_known, suggest
from .yaml_text import inline_yaml


def numbered(names: Iterable[str]) -> list[str]:
    """The names made unique: a repeated one gets `_2`, `_3` and so on."""
    given = list(names)
    unique: list[str] = []
    for name in given:
        candidate = name
        number = 1
        # A suffix must not make a name that comes later in the list.
        while candidate in unique or (number > 1 and candidate in given):
            number += 1
            candidate = f"{name}_{number}"
        unique.append(candidate)
    return unique


def file_name(name: str) -> str:
    return re.sub(r"[^\w.-]+", "_", name.lower())


def resolve(kind: str, name: object, built_in: Mapping[str, object]) -> Any:
    """The built-in object with this name, or the object at this dotted path. An object comes back as it is."""
    if not isinstance(name, str):
        return name
    if "." not in name.strip("."):
        require_known(kind, name, built_in)
        return built_in[name]
    module_name, attribute = name.rsplit(".", 1)
    if os.getcwd() not in sys.path:
        # `trl grpo` does this too, so that a module in the working directory is found.
        sys.path.insert(0, os.getcwd())
    try:
        module = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        raise InputError(f"Cannot import the {kind} '{name}': {error}.") from error
    if not hasattr(module, attribute):
        public = [option for option in dir(module) if not option.startswith("_")]
        raise InputError(f"Unknown {kind} '{name}'. {suggest(attribute, public)}".strip())
    return getattr(module, attribute)


def split_entry(kind: str, entry: object) -> tuple[Any, dict[str, Any]]:
    """The name and the arguments of a config entry: `name`, or `{name: ..., argument: ...}` as a mapping or as text.

    In Python an object may stand in place of the name.
    """
    entry = inline_yaml(entry)
    arguments = dict(entry) if isinstance(entry, Mapping) else {"name": entry}
    name = arguments.pop("name", None)
    if isinstance(name, list | tuple | int | float | None):
        raise InputError(f"A {kind} is a name, or a mapping with the key 'name', but got {entry!r}.")
    if isinstance(name, os.PathLike):
        name = os.fspath(name)
    return name, arguments


def as_list(value: object) -> list[Any]:
    """A list of the values in a collection, or of the one value."""
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str | Mapping) else [value]


def named_parameters(function: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    parameters = inspect.signature(function).parameters
    return {name: p for name, p in parameters.items() if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}


def call_with(name: str, function: Callable[..., Any], arguments: Mapping[str, object]) -> Any:
    """`function(**arguments)`, with a misspelt or missing argument reported by name."""
    check_arguments(name, function, arguments)
    return function(**arguments)


def check_arguments(name: str, function: Callable[..., Any], arguments: Mapping[str, object]) -> None:
    signature = inspect.signature(function)
    if not any(p.kind is p.VAR_KEYWORD for p in signature.parameters.values()):
        for argument in arguments:
            require_known(f"{name} argument", argument, named_parameters(function))
    try:
        signature.bind(**arguments)
    except TypeError as error:
        raise InputError(f"{name}: {error}.") from error


def takes_key(target: object, key: str) -> bool:
    """Whether a key of an entry is an argument of the class or function that it names, and so is not ours."""
    return (inspect.isclass(target) or inspect.isfunction(target)) and key in named_parameters(target)
