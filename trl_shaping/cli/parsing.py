"""A YAML config and flags to TRL's dataclasses, with nothing misspelt or mistyped let through."""

import argparse
import os
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

import torch
from trl import TrlParser

from .._names import InputError, require_known, require_positive
from .yaml_text import read_config


def parse(command: str, arguments: Sequence[str], dataclass_types: Sequence[type]) -> tuple[Any, ...]:
    own = argparse.ArgumentParser(f"trl-shaping {command}", add_help=False, allow_abbrev=False)
    own.add_argument("--config")
    own.add_argument("--help-all", action="store_true")
    options, flags = own.parse_known_args(arguments)
    parser = TrlParser(dataclass_types, prog=own.prog, allow_abbrev=False, usage="%(prog)s [--config FILE] [flags]")
    if options.help_all:
        parser.parse_args(["--help"])

    config = read_config(Path(options.config)) if options.config else {}
    environment = config.pop("env", None) or {}
    if not isinstance(environment, dict):
        raise InputError("'env' must be a mapping of variables to values.")
    os.environ.update({name: str(value) for name, value in environment.items()})

    keys = {field.name for dataclass_type in dataclass_types for field in fields(dataclass_type) if field.init}
    for key in config:
        require_known(f"key in {options.config}:", key, keys)
    _, unknown = parser.parse_known_args(flags)
    for flag in unknown:
        if flag.startswith("--"):
            require_known("flag", flag.partition("=")[0], [f"--{key}" for key in ("config", *keys)])
        raise InputError(f"Unexpected argument '{flag}'. A config file is given as --config FILE.")

    if "use_cpu" in keys and not torch.accelerator.is_available():  # TRL's default of bf16 would stop the run
        config = {"use_cpu": True, "bf16": False} | config
    parser.set_defaults_with_config(**{key: _as_flag_value(parser, key, value) for key, value in config.items()})
    if "global_batch_size" in keys:
        flags += _accumulation(parser.parse_known_args(flags)[0])
    try:
        return tuple(parser.parse_args_into_dataclasses(flags, look_for_args_file=False))
    except ValueError as error:
        raise InputError(str(error)) from error


def _accumulation(given: argparse.Namespace) -> list[str]:
    """The flags that give `global_batch_size`, with micro-batches no larger than the config's."""
    size, processes = given.global_batch_size, int(os.environ.get("WORLD_SIZE", 1))
    if size is None:
        return []
    require_positive(int, global_batch_size=size, per_device_train_batch_size=given.per_device_train_batch_size)
    if given.gradient_accumulation_steps != 1:
        raise InputError("Set either global_batch_size or gradient_accumulation_steps.")
    if size % processes:
        raise InputError(f"global_batch_size={size} cannot be shared equally among {processes} processes.")
    own = size // processes
    micro_batch = max(rows for rows in range(1, given.per_device_train_batch_size + 1) if own % rows == 0)
    return ["--per_device_train_batch_size", str(micro_batch), "--gradient_accumulation_steps", str(own // micro_batch)]


def _as_flag_value(parser: argparse.ArgumentParser, key: str, value: Any) -> Any:
    """argparse checks a default only if it is a string, and does not make a list of it."""
    action = next(action for action in parser._actions if action.dest == key)
    if value is None and action.default is not None and key != "pad_to_multiple_of":
        raise InputError(f"'{key}' has no value in the config.")
    if action.nargs == "+":
        return value if isinstance(value, list | None) else [value]
    if action.type is str and type(value) in (int, float):  # as in `output_dir: 2026`
        return str(value)
    takes_number = action.type in (int, float)
    if takes_number and (isinstance(value, bool | list | dict) or (action.type is int and value != _whole(value))):
        raise InputError(f"'{key}' must be a {'whole ' * (action.type is int)}number, but got {value!r}.")
    return _whole(value) if action.type is int else value


def _whole(value: Any) -> Any:
    return int(value) if isinstance(value, float) and abs(value) < float("inf") else value
