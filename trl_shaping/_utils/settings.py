"""A job's settings, from a config and keywords to its dataclasses, with nothing misspelt or mistyped let through."""

import argparse
import os
from collections.abc import Mapping, Sequence
from dataclasses import field, fields
from pathlib import Path
from typing import Any

from transformers import HfArgumentParser

from .errors import InputError
from .mistakes import Mistakes, hint_for_key
from .names import as_list
from .secrets import HIDDEN
from .yaml_text import inline_mapping, read_config

# A config is given as a YAML file, or as the mapping that such a file holds.
Config = str | os.PathLike[str] | Mapping[str, Any] | None
# These may be left empty, because None is their default in `trl grpo`.
_MAY_BE_EMPTY = ("reward_funcs", "test_split_size")


def setting(default: object, help: str, **flag_options: object) -> Any:
    """A dataclass field that is also a config key and a flag. `--help` reads the text from the code."""
    if isinstance(default, list):
        return field(default_factory=default.copy, metadata={"help": help, **flag_options})
    return field(default=default, metadata={"help": help, **flag_options})


def setting_names(types: Sequence[type]) -> list[str]:
    return [declared.name for settings in types for declared in fields(settings) if declared.init]


def flag_parser(types: Sequence[type], **options: object) -> HfArgumentParser:
    """A parser for the dataclasses' keys. If two of them share a key, both get its value."""
    return HfArgumentParser(types, conflict_handler="resolve", **options)


def read_settings(
    types: Sequence[type], config: Config, keywords: Mapping[str, object], mistakes: Mistakes
) -> dict[str, Any]:
    """The values that were given and are sound, converted as their flags would be. A keyword wins over the config.

    A dataclass may check its keys' values further, in a static method `check_values(values, mistakes)`.
    """
    is_file = isinstance(config, str | os.PathLike)
    given = read_config(Path(config)) if isinstance(config, str | os.PathLike) else inline_mapping("config", config)
    # `--x` and `--no_x` share a destination. The reversed order lets `--x` win.
    actions = {action.dest: action for action in reversed(flag_parser(types)._actions)}
    known = ["env", *setting_names(types)]
    values = {}
    for key, value in (given | dict(keywords)).items():
        with mistakes.noted():
            if key not in known:
                place = f" in {config}:" if is_file and key in given else ""
                raise InputError(f"Unknown key{place} '{key}'. {hint_for_key(key, known)}".strip())
            if HIDDEN in repr(value):
                raise InputError(f"'{key}' holds a value that was hidden when the config was stored. Fill it in.")
            if key == "env":
                values[key] = inline_mapping("env", value)
            elif value is not None or key not in _MAY_BE_EMPTY:
                values[key] = _converted(actions[key], value)
    for kind in types:
        if hasattr(kind, "check_values"):
            kind.check_values(values, mistakes)
    return values


def build_settings(types: Sequence[type], values: Mapping[str, Any], mistakes: Mistakes | None = None) -> list[Any]:
    """Raises all that is wrong, with any earlier `mistakes`. The variables under the key `env` are set first."""
    mistakes = mistakes or Mistakes()
    os.environ.update({name: str(value) for name, value in values.get("env", {}).items()})
    settings = []
    for kind in types:
        try:
            settings.append(kind(**{key: values[key] for key in setting_names([kind]) if key in values}))
        except ValueError as error:
            mistakes.messages.append(str(error))
    mistakes.raise_any()
    return settings


def load_settings(types: Sequence[type], config: Config, keywords: Mapping[str, object]) -> list[Any]:
    mistakes = Mistakes()
    return build_settings(types, read_settings(types, config, keywords, mistakes), mistakes)


def _converted(action: argparse.Action, value: object) -> Any:
    key = action.dest
    kind = action.type
    if value is None:
        if action.default is not None and key != "pad_to_multiple_of":
            raise InputError(f"'{key}' has no value in the config.")
        return None
    if action.nargs == "+":
        return as_list(value)
    # YAML reads a text such as the 2026 of `output_dir: 2026` as a number.
    if isinstance(value, os.PathLike) or (kind is str and type(value) in (int, float)):
        return str(value)
    if kind in (int, float):
        return _number(key, value, is_whole=kind is int)
    try:
        return kind(value) if isinstance(value, str) and callable(kind) else value
    except (ValueError, TypeError, argparse.ArgumentTypeError) as error:
        raise InputError(f"'{key}' cannot be {value!r}: {error}") from error


def _number(key: str, value: Any, is_whole: bool) -> float:
    try:
        number = value if type(value) is int else float(value)
        if not isinstance(value, bool) and (not is_whole or number == int(number)):
            return int(number) if is_whole else number
    except (ValueError, TypeError, OverflowError):
        pass
    noun = "whole number" if is_whole else "number"
    raise InputError(f"'{key}' must be a {noun}, but got {value!r}.")
