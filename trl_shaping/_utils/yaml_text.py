"""YAML 1.2 from a config file or a flag. In 1.2 `no` is text, `1e-6` is a number and `010` is ten."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, YAMLError
from ruamel.yaml.constructor import SafeConstructor

from .decoding import decode
from .errors import InputError
from .files import atomic_write


class _DatesAsText(SafeConstructor):
    """YAML 1.2 has no dates, but ruamel.yaml still builds them."""


_DatesAsText.add_constructor("tag:yaml.org,2002:timestamp", SafeConstructor.construct_yaml_str)


def inline_yaml(value: object) -> Any:
    """A mapping that was given in a flag, such as '{name: x, weight: 0.5}'. Anything else comes back as it is."""
    if not (isinstance(value, str) and value.lstrip().startswith("{")):
        return value
    return load_yaml(value, f"'{value}'")


def inline_list(value: object) -> Any:
    """A list that was given in a flag, such as '[a, b]'. Anything else comes back as it is."""
    return load_yaml(value, f"'{value}'") if isinstance(value, str) and value.lstrip().startswith("[") else value


def inline_mapping(setting: str, value: object) -> dict[str, Any]:
    mapping = inline_yaml(value) or {}
    if not isinstance(mapping, Mapping):
        raise InputError(f"{setting} must be a mapping, but got {mapping!r:.100}.")
    return dict(mapping)


def read_config(path: Path) -> dict[str, Any]:
    try:
        config = load_yaml(decode(path.read_bytes(), str(path)), f"'{path}'")
    except OSError as error:
        raise InputError(f"Cannot read the config '{path}': {error.strerror}.") from error
    if not isinstance(config, dict):
        raise InputError(f"The config '{path}' must be a mapping of keys to values.")
    return config


def load_yaml(text: str, origin: str) -> Any:
    # The C parser implements YAML 1.1, so we need the pure one.
    yaml = YAML(typ="safe", pure=True)
    yaml.Constructor = _DatesAsText
    try:
        return yaml.load(text)
    except YAMLError as error:
        # The end of ruamel's message is advice for programmers, and would confuse a user.
        reason = str(error).partition("\nTo suppress this check")[0]
        raise InputError(f"{origin} is not valid YAML: {reason}") from error


def write_config(path: Path, config: Mapping[str, object]) -> None:
    with atomic_write(path) as unfinished:
        YAML().dump(dict(config), unfinished)
