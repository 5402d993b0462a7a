"""Checksums of the user's modules that a job runs, so that a sweep notices an edit. No module is imported."""

import ast
import importlib.util
import os
import site
import sysconfig
import zlib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path

from ..._utils.yaml_text import inline_yaml

# The keys whose values may be dotted paths. In a mapping under one of them, so may `name`.
_CODE_KEYS = (
    "method",
    "reward_funcs",
    "callbacks",
    "entries",
    "answer_extractor",
    "grader",
    "gate",
    "base_reward",
    "tools",
    "environment_factory",
    "rollout_func",
)
# An upgrade of these is not an edit, and run.json records the versions.
_INSTALLED = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())


def module_checksums(config: Mapping[str, object]) -> dict[str, int]:
    """By name, for the modules that the plain config names and for those that they import. Comments do not count."""
    checksums: dict[str, int] = {}
    waiting = list(_dotted_paths(config))
    while waiting:
        for spec in _modules_on(waiting.pop()):
            if spec.name not in checksums and str(spec.origin).endswith(".py"):
                tree = _parsed(Path(str(spec.origin)))
                checksums[spec.name] = zlib.crc32(ast.unparse(tree).encode())
                waiting.extend(_imports(tree, spec.parent or ""))
    return dict(sorted(checksums.items()))


def _dotted_paths(value: object, is_code: bool = False) -> Iterator[str]:
    if is_code:
        value = inline_yaml(value)
    if isinstance(value, Mapping):
        for key, part in value.items():
            # A mapping with no name lists several environments.
            names_code = is_code and (key == "name" or "name" not in value)
            yield from _dotted_paths(part, names_code or key in _CODE_KEYS)
    elif isinstance(value, list):
        for part in value:
            yield from _dotted_paths(part, is_code)
    elif is_code and isinstance(value, str) and "." in value:
        yield value


def _modules_on(path: str) -> Iterator[ModuleSpec]:
    """The user's packages and module along a dotted path, from the outermost on."""
    top, *rest = path.split(".")
    if not top.isidentifier() or top in ("__main__", "trl_shaping"):
        return
    # A job looks in the working directory first.
    spec = PathFinder.find_spec(top, [os.getcwd()])
    if spec is None or spec.origin is None:
        # A module that was made in memory has no spec.
        with suppress(ValueError):
            spec = importlib.util.find_spec(top) or spec
    while spec is not None and not any(Path(spec.origin or "").is_relative_to(folder) for folder in _INSTALLED):
        yield spec
        if not rest or spec.submodule_search_locations is None:
            return
        # Only the last part is looked up, or a namespace package would search the imported modules for its parent.
        name = f"{spec.name}.{rest[0]}"
        spec = PathFinder.find_spec(rest.pop(0), list(spec.submodule_search_locations))
        if spec is not None:
            spec.name = name


def _parsed(file: Path) -> ast.Module:
    try:
        return ast.parse(file.read_bytes())
    except SyntaxError:
        # The job reports the error when it imports the module.
        return ast.Module([], [])


def _imports(tree: ast.Module, package: str) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            # A relative import outside any package cannot be resolved.
            with suppress(ImportError):
                module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                yield from (f"{module}.{alias.name}" for alias in node.names)
