"""YAML from a config file or from a flag."""

import re
from pathlib import Path
from typing import Any

import yaml

from .._decoding import decode
from .._names import InputError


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
    return load_yaml(value, f"'{value}'")


def inline_mapping(setting: str, value: Any) -> dict[str, Any]:
    mapping = inline_yaml(value) or {}
    if not isinstance(mapping, dict):
        raise InputError(f"{setting} must be a mapping, but got {mapping!r}.")
    return mapping


def read_config(path: Path) -> dict[str, Any]:
    try:
        config = load_yaml(decode(path.read_bytes(), str(path)), f"'{path}'")
    except OSError as error:
        raise InputError(f"Cannot read the config '{path}': {error.strerror}.") from error
    if not isinstance(config, dict):
        raise InputError(f"The config '{path}' must be a mapping of keys to values.")
    return config


def load_yaml(text: str, source: str) -> Any:
    try:
        return yaml.load(text, _Loader)
    except yaml.YAMLError as error:
        raise InputError(f"{source} is not valid YAML: {error}") from error
