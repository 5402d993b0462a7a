"""A YAML config and flags to TRL's dataclasses, with nothing misspelt or mistyped let through."""

import argparse
import os
import re
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

import torch
import yaml
from trl import TrlParser

from .._decoding import decode
from .._names import InputError, require_known


class _Loader(yaml.SafeLoader):
    """YAML 1.2's scalars, so that `no` is text and `1e-6` a number, and no key given twice."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.YAMLError(f"'{key.value}' is given a second time on line {key.start_mark.line + 1}.")
                seen.add(key.value)
        return super().construct_mapping(node, deep)


_Loader.yaml_implicit_resolvers = {
    first: [(tag, pattern) for tag, pattern in resolvers if not tag.endswith((":bool", ":timestamp"))]
    for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
}
_Loader.add_implicit_resolver("tag:yaml.org,2002:bool", re.compile(r"(?i:true|false)$"), list("tTfF"))
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?\d+\.?\d*[eE][-+]?\d+$"), list("-+0123456789")
)


def inline_yaml(value: Any) -> Any:
    """A mapping that was given in a flag, such as '{name: x, weight: 0.5}'. Anything else comes back as it is."""
    if not (isinstance(value, str) and value.lstrip().startswith("{")):
        return value
    return _load_yaml(value, f"'{value}'")


def inline_mapping(setting: str, value: Any) -> dict[str, Any]:
    mapping = inline_yaml(value) or {}
    if not isinstance(mapping, dict):
        raise InputError(f"{setting} must be a mapping, but got {mapping!r}.")
    return mapping


def parse(command: str, arguments: Sequence[str], dataclass_types: Sequence[type]) -> tuple[Any, ...]:
    own = argparse.ArgumentParser(f"trl-shaping {command}", add_help=False, allow_abbrev=False)
    own.add_argument("--config")
    own.add_argument("--help-all", action="store_true")
    options, flags = own.parse_known_args(arguments)
    parser = TrlParser(dataclass_types, prog=own.prog, allow_abbrev=False, usage="%(prog)s [--config FILE] [flags]")
    if options.help_all:
        parser.parse_args(["--help"])

    config = _read_config(Path(options.config)) if options.config else {}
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
    try:
        return tuple(parser.parse_args_into_dataclasses(flags, look_for_args_file=False))
    except ValueError as error:
        raise InputError(str(error)) from error


def _read_config(path: Path) -> dict[str, Any]:
    try:
        config = _load_yaml(decode(path.read_bytes(), str(path)), f"'{path}'")
    except OSError as error:
        raise InputError(f"Cannot read the config '{path}': {error.strerror}.") from error
    if not isinstance(config, dict):
        raise InputError(f"The config '{path}' must be a mapping of keys to values.")
    return config


def _load_yaml(text: str, source: str) -> Any:
    try:
        return yaml.load(text, _Loader)
    except yaml.YAMLError as error:
        raise InputError(f"{source} is not valid YAML: {error}") from error


def _as_flag_value(parser: argparse.ArgumentParser, key: str, value: Any) -> Any:
    """argparse checks a default only if it is a string, and does not make a list of it."""
    action = next(action for action in parser._actions if action.dest == key)
    if value is None and action.default is not None and key != "pad_to_multiple_of":
        raise InputError(f"'{key}' has no value in the config.")
    if action.nargs == "+":
        return value if isinstance(value, list | None) else [value]
    takes_number = action.type in (int, float)
    if takes_number and (isinstance(value, bool | list | dict) or (action.type is int and value != _whole(value))):
        raise InputError(f"'{key}' must be a {'whole ' * (action.type is int)}number, but got {value!r}.")
    return _whole(value) if action.type is int else value


def _whole(value: Any) -> Any:
    return int(value) if isinstance(value, float) and abs(value) < float("inf") else value
