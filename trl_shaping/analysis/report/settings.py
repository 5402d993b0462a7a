"""The runs' settings, from run.json, as the page's tables."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from ..._utils.secrets import without_secrets
from ...rollouts.run import Run
from .seeds import Seeds

_MAIN = (
    "model",
    "methods",
    "reward_weights",
    "dataset_name",
    "max_steps",
    "learning_rate",
    "num_generations",
    "generation_batch_size",
    "max_completion_length",
    "temperature",
    "beta",
    "loss_type",
    "seed",
    "processes",
)
_OF_ONE_START = ("output_dir", "run_name", "logging_dir", "overwrite_output_dir", "resume_from_checkpoint")
# The record also has these in their resolved form, as `methods` and `model`.
_GIVEN_TWICE = ("method", "model_name_or_path")
_LONGEST = 500


class SettingTables(NamedTuple):
    """By key: `differing` has a value for each of `runs`, and the other two the value that all of them share."""

    runs: list[str]
    differing: dict[str, list[str]]
    main: dict[str, str]
    rest: dict[str, str]


def setting_tables(runs: Mapping[str, Run], seeds: Seeds) -> SettingTables:
    """The settings that differ and those that do not. Of several seeds, the first stands for all."""
    settings = {}
    of_methods = set()
    for name, runs_by_seed in seeds.items():
        record = runs[next(iter(runs_by_seed.values()))].record
        if not record:
            continue
        settings[name] = _settings(record)
        if len(runs_by_seed) > 1:
            settings[name]["seed"] = ", ".join(map(str, runs_by_seed))
        # A key such as `ears_alpha` has a value even in a run without EARS, so only the `methods` row shows it.
        for method in record.get("methods", []):
            of_methods |= {f"{method['name']}_{key}" for key in method}
    tables = SettingTables(list(settings), {}, {}, {})
    keys = {key for of_run in settings.values() for key in of_run} - {*_OF_ONE_START, *_GIVEN_TWICE, *of_methods}
    for key in [*(key for key in _MAIN if key in keys), *sorted(keys - set(_MAIN))]:
        values = [of_run.get(key, "") for of_run in settings.values()]
        shown = [value if len(value) <= _LONGEST else f"{value[:_LONGEST]}…" for value in values]
        if len(set(values)) > 1:
            tables.differing[key] = shown
        elif key in _MAIN:
            tables.main[key] = shown[0]
        else:
            tables.rest[key] = shown[0]
    return tables


def _settings(record: dict[str, Any]) -> dict[str, str]:
    # A run.json from the release at commit 057f4c0 may hold secrets.
    record = without_secrets(record)
    values = record.get("config", {}) | {key: record[key] for key in _MAIN if key in record}
    values |= {f"version of {name}": version for name, version in record.get("versions", {}).items()}
    if "methods" in record:
        values["methods"] = " + ".join(map(_method_text, record["methods"])) or "grpo"
    return {
        key: value if isinstance(value, str) else json.dumps(value, ensure_ascii=False) for key, value in values.items()
    }


def _method_text(method: Mapping[str, object]) -> str:
    settings = ", ".join(f"{key}={value}" for key, value in method.items() if key != "name" and value is not None)
    return f"{method['name']} ({settings})" if settings else str(method["name"])
