"""A sweep's config to its runs, and each run to the commands that make it. docs/sweeps.md gives the format."""

import argparse
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .._names import InputError, require_known, require_positive, suggest
from .yaml_text import inline_mapping, read_config

_BASES = ("train", "sft", "eval")
_MAPPINGS = (*_BASES, "variables", "steps", "options")
_KEYS = ("extends", "output_dir", "seeds", "baseline", "grid", *_MAPPINGS)
_STEP_COMMANDS = ("train", "sft", "traces", "reward-model", "warm-start")
_PLACEHOLDER = re.compile(r"\$\{(\w+)\}")


@dataclass(frozen=True)
class Job:
    command: str
    config: dict[str, Any]

    @property
    def folder(self) -> Path:
        return Path(self.config["output_dir"])


@dataclass(frozen=True)
class PlannedRun:
    """`jobs` are in order, and end with the evaluation if the sweep has one."""

    labels: tuple[str, ...]
    seed: int
    folder: Path
    jobs: list[Job]


@dataclass(frozen=True)
class Plan:
    runs: list[PlannedRun]
    baseline: str


def add_plan_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--output_dir")
    parser.add_argument("--seeds", nargs="+", type=int)
    parser.add_argument("--only", nargs="+", default=[])
    parser.add_argument("--set")
    parser.add_argument("--dataset_path")


def read_plan(path: Path, flags: argparse.Namespace) -> Plan:
    sweep = _read(path, ()) | {key: value for key in ("output_dir", "seeds") if (value := getattr(flags, key))}
    for key in ("output_dir", "grid"):
        if not sweep.get(key):
            raise InputError(f"'{path}' has no {key}.")
    seeds = list(dict.fromkeys(_as_list(sweep.get("seeds", 42))))
    for seed in seeds:
        require_positive(int, or_zero=True, seed=seed)
    cells = dict(cell for grid in _as_list(sweep["grid"]) for cell in _cells(sweep, grid))
    known = {label for cell in cells for _, label in cell}
    for label in flags.only:
        require_known("label", label, sorted(known))
    # Labels of one axis are alternatives, and every axis that is named must match.
    wanted = {axis for cell in cells for axis, label in cell if label in flags.only}
    kept = {cell: own for cell, own in cells.items() if all(dict(cell).get(axis) in flags.only for axis in wanted)}
    if not kept or not seeds:
        raise InputError(f"'{path}' has no run" + (f" with all of {', '.join(flags.only)}." if flags.only else "."))
    last = inline_mapping("--set", flags.set)
    runs = [
        _run(sweep, dict(cell), [*own, last], seed, flags.dataset_path) for seed in seeds for cell, own in kept.items()
    ]
    by_folder: dict[Path, Job] = {}
    for job in (job for run in runs for job in run.jobs):
        if by_folder.setdefault(job.folder, job) != job:
            raise InputError(f"Two jobs with different settings have the output_dir '{job.folder}'.")
    return Plan(runs, str(sweep.get("baseline", "grpo")))


def _read(path: Path, extending: tuple[Path, ...]) -> dict[str, Any]:
    """With the files that it names read in, and merged over the sweep that it extends."""
    if path.resolve() in extending:
        raise InputError(f"'{path}' extends itself.")
    sweep = read_config(path)
    for key in sweep:
        require_known(f"key in {path}:", key, _KEYS)
    for key in _MAPPINGS:
        value = sweep.get(key) or {}
        sweep[key] = (
            read_config(path.parent / value) if key in _BASES and isinstance(value, str) else _mapping(key, value)
        )
    for name, step in sweep["steps"].items():
        base = _mapping(f"The step '{name}'", step).pop("base", None)
        sweep["steps"][name] = (read_config(path.parent / base) if base else {}) | step
    if "extends" not in sweep:
        return sweep
    parent = _read(path.parent / sweep["extends"], (*extending, path.resolve()))
    options = {axis: parent["options"].get(axis, {}) | _mapping(axis, own) for axis, own in sweep["options"].items()}
    sweep["options"] = options
    return parent | sweep | {key: parent[key] | sweep[key] for key in _MAPPINGS}


def _cells(sweep: dict[str, Any], grid: Any) -> Iterator[tuple[tuple[tuple[str, str], ...], list[dict[str, Any]]]]:
    """Each combination's (axis, label) pairs, and the settings that they stand for."""

    def choice(axis: str, value: Any) -> tuple[tuple[str, str], dict[str, Any]]:
        if axis in sweep["options"]:
            require_known(axis, value, sweep["options"][axis])
            label, settings = value, _mapping(f"The {axis} '{value}'", sweep["options"][axis][value] or {})
        else:
            label, settings = (
                f"{axis}={value}",
                {"variables": {axis: value}} if axis in sweep["variables"] else {axis: value},
            )
        return (axis, re.sub(r"[^\w.=+-]+|^\.+", "_", label)), settings

    axes = [[choice(axis, value) for value in _as_list(values)] for axis, values in _mapping("grid", grid).items()]
    for axis in axes:
        if len({label for label, _ in axis}) < len(axis):
            raise InputError(f"Two values of '{axis[0][0][0]}' in the grid have the same label.")
    for combination in itertools.product(*axes):
        yield tuple(label for label, _ in combination), [settings for _, settings in combination]


def _run(
    sweep: dict[str, Any],
    labels: dict[str, str],
    layers: Sequence[Mapping[str, Any]],
    seed: int,
    dataset_path: str | None,
) -> PlannedRun:
    folder = Path(str(sweep["output_dir"]), *labels.values(), f"seed-{seed}")
    command = next((layer["command"] for layer in reversed(layers) if "command" in layer), "train")
    require_known("command", command, ("train", "sft", "none"))
    training = dict(sweep["train" if command == "none" else command])
    evaluation, variables, needs = dict(sweep["eval"]), dict(sweep["variables"]), []
    for layer in layers:
        training |= {
            key: value for key, value in layer.items() if key not in (*_BASES, "command", "variables", "needs")
        }
        training |= _mapping(command, layer.get(command, {}))
        evaluation |= _mapping("eval", layer.get("eval", {}))
        variables |= _mapping("variables", layer.get("variables", {}))
        needs += _as_list(layer.get("needs", []))
    named = {axis: label for axis, label in labels.items() if axis in sweep["options"]}
    names = training | variables | named | {"output_dir": str(sweep["output_dir"]), "seed": seed}
    local = {"dataset_path": dataset_path} if dataset_path else {}

    jobs = []
    for name in dict.fromkeys(needs):
        require_known("step", name, sweep["steps"])
        step = dict(sweep["steps"][name])
        step_command = step.pop("command", None)
        require_known(f"command of the step '{name}':", step_command, _STEP_COMMANDS)
        if not step.get("output_dir"):
            raise InputError(f"The step '{name}' has no output_dir.")
        jobs.append(
            Job(step_command, _filled(step, names) | (local if step_command in ("train", "sft", "traces") else {}))
        )
    training = _filled(training, names) | local | {"seed": seed, "output_dir": str(folder)}
    if command != "none":
        jobs.append(Job(command, training))
    if evaluation:
        model = training.get("model_name_or_path") if command == "none" else str(folder)
        place = {"model_name_or_path": model, "output_dir": str(folder / evaluation.get("output_dir", "eval"))}
        jobs.append(Job("eval", {"seed": seed} | _filled(evaluation, names) | local | place))
    return PlannedRun(tuple(labels.values()), seed, folder, jobs)


def _filled(value: Any, names: Mapping[str, Any], filling: tuple[str, ...] = ()) -> Any:
    """A text that is only a placeholder takes the value's type."""

    def lookup(name: str) -> Any:
        if name not in names or name in filling:
            raise InputError(f"Nothing fills ${{{name}}}. {suggest(name, set(names) - {name})}".strip())
        return _filled(names[name], names, (*filling, name))

    if isinstance(value, dict):
        return {key: _filled(part, names, filling) for key, part in value.items()}
    if isinstance(value, list):
        return [_filled(part, names, filling) for part in value]
    if not isinstance(value, str):
        return value
    whole = _PLACEHOLDER.fullmatch(value)
    return lookup(whole[1]) if whole else _PLACEHOLDER.sub(lambda match: str(lookup(match[1])), value)


def _mapping(name: str, value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise InputError(f"{name} must be a mapping, but got {value!r:.100}.")
    return value


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
