"""The public interface as plain data. `python -m tests.release.interface` pins it, after `make docs`."""

import argparse
import contextlib
import importlib
import inspect
import io
import json
import re
from dataclasses import fields
from pathlib import Path
from unittest.mock import patch

from trl import GRPOConfig, ModelConfig, SFTConfig

from trl_shaping import experiments
from trl_shaping.cli import COMMANDS, main
from trl_shaping.evaluation.task_entries import Entry
from trl_shaping.methods.registry import BY_NAME
from trl_shaping.reward_model.traces.providers import _PROVIDERS
from trl_shaping.rewards.from_config import built_in_rewards
from trl_shaping.runs.sweep_plan import _KEYS as SWEEP_KEYS
from trl_shaping.tasks.catalogue import TASKS
from trl_shaping.tasks.loading import OPTIONS

PINNED = Path(__file__).with_name("interface.json")
PACKAGES = "functional answers tasks embeddings methods reward_model rewards evaluation analysis experiments cli"
# TRL's own keys change with its releases, so one of each of its configs stands for the rest.
TRL_KEYS = {field.name for config in (GRPOConfig, SFTConfig, ModelConfig) for field in fields(config)}
KEPT_TRL_KEYS = {"num_generations", "packing", "use_peft", "learning_rate"}


def interface():
    return {"names": public_names(), "commands": {name: flags(name) for name in COMMANDS}, "words": words()}


def shown_in(site, everything):
    """Without the names and the flags that no page of the built manual shows."""
    text = " ".join(page.read_text() for page in site.rglob("*.html"))
    shown = {"__call__", *re.findall(r"\w+", text), *re.findall(r"(?<=--)[\w-]+", text)}
    names = {name: value for name, value in everything["names"].items() if name.split(".")[-1] in shown}
    commands = {
        command: {flag: value for flag, value in known.items() if flag.lstrip("-") in shown}
        for command, known in everything["commands"].items()
    }
    return everything | {"names": names, "commands": commands}


def public_names():
    """Each name, and each public member of a class, with its parameters if it can be called."""
    found = {}
    for module in map(importlib.import_module, ["trl_shaping", *(f"trl_shaping.{p}" for p in PACKAGES.split())]):
        for name in [*module.__all__, *["train_async"] * (module is experiments)]:
            found[f"{module.__name__}.{name}"] = parameters(value := getattr(module, name))
            owners = [c for c in getattr(value, "__mro__", ()) if c.__module__.startswith("trl_shaping")]
            for member in {m for owner in owners for m in vars(owner) if m == "__call__" or not m.startswith("_")}:
                found[f"{module.__name__}.{name}.{member}"] = parameters(getattr(value, member, None))
    return found


def parameters(value):
    if not callable(value):
        return None
    parameters = inspect.signature(value).parameters.values()
    if inspect.isclass(value) and hasattr(value, "_VALID_DICT_FIELDS"):
        parameters = [p.replace(kind=p.KEYWORD_ONLY) for p in parameters if p.name not in TRL_KEYS - KEPT_TRL_KEYS]
    return [f"{p.kind.name} {p.name}" + ("" if p.default is p.empty else f"={shown(p.default)}") for p in parameters]


def shown(default):
    return getattr(default, "__name__", None) or repr(default)


def flags(command):
    """Each flag with the number of values that it takes. A command with a config has one for each key."""
    parsers, parse = [], argparse.ArgumentParser.parse_known_args

    def recording(parser, *args, **kwargs):
        parsers.append(parser)
        return parse(parser, *args, **kwargs)

    with (
        patch.object(argparse.ArgumentParser, "parse_known_args", recording),
        contextlib.redirect_stderr(io.StringIO()),
        contextlib.suppress(SystemExit),
    ):
        main([command, "--no_such_flag"])
    found = {}
    for parser in parsers:
        keys = {field.name for settings in getattr(parser, "dataclass_types", ()) for field in fields(settings)}
        left_out = TRL_KEYS - KEPT_TRL_KEYS if "learning_rate" in keys else ()
        for action in parser._actions:
            if action.dest not in (*left_out, "help"):
                default = f", default {action.default!r}" if keys else ""
                found |= dict.fromkeys(action.option_strings, f"nargs {action.nargs}{default}")
    return found


def words():
    """The names and keys that stand inside a config's values."""
    sources = {key: [field.name for field in fields(source)] for key, source in _PROVIDERS.items()}
    return {
        "methods": sorted(BY_NAME),
        "rewards": sorted(name for name, reward in built_in_rewards().items() if "trl_shaping" in reward.__module__),
        "tasks": sorted(TASKS),
        "task options": sorted(OPTIONS),
        "keys of a task in eval": [field.name for field in fields(Entry)],
        "keys of a sweep": sorted(SWEEP_KEYS),
        **{f"keys of a source of traces with {key}": names for key, names in sources.items()},
    }


if __name__ == "__main__":
    PINNED.write_text(json.dumps(shown_in(Path("site"), interface()), indent=1, sort_keys=True) + "\n")
