"""From a sweep's config to its runs and their jobs. docs/reference/commands.md has the format."""

import itertools
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .._utils.errors import InputError, require_known, require_positive, suggest
from .._utils.names import as_list
from .._utils.plain import as_plain
from .._utils.secrets import without_checksums, without_secrets
from .._utils.settings import Config
from .._utils.yaml_text import inline_mapping, read_config

_BASES = ("train", "sft", "eval")
_MAPPINGS = (*_BASES, "variables", "steps", "options")
_KEYS = ("extends", "output_dir", "seeds", "baseline", "grid", *_MAPPINGS)
_STEP_COMMANDS = ("train", "sft", "traces", "reward-model", "warm-start")
_SET_BY_THE_SWEEP = ("output_dir", "resume_from_checkpoint", "overwrite_output_dir")
_EPISODE_KEYS = ("tools", "environment_factory", "max_tool_calling_iterations", "chat_template_kwargs")
_DEFAULT_SEED = 42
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
class SweepPlan:
    runs: list[PlannedRun]
    baseline: str


def read_plan(
    config: Config,
    keys: Mapping[str, object],
    only: str | Sequence[str] = (),
    overrides: str | Mapping[str, Any] | None = None,
    dataset_path: str | os.PathLike[str] | None = None,
) -> SweepPlan:
    """`keys` take the place of the config's own, and `overrides` are settings for every run."""
    keys = {key: value for key, value in keys.items() if value is not None}
    only = as_list(only)
    last = inline_mapping("set", overrides)
    if isinstance(config, str | os.PathLike):
        origin = f"'{config}'"
        sweep = _resolved(read_config(Path(config)) | keys, origin, Path(config).parent, (Path(config).resolve(),))
    else:
        origin = "The sweep"
        sweep = _resolved(inline_mapping("config", config) | keys, "the sweep", Path(), ())
    for key in ("output_dir", "grid"):
        if not sweep.get(key):
            raise InputError(f"{origin} has no {key}.")
    cells: list[tuple[dict[str, str], list[dict[str, Any]]]] = []
    for grid in as_list(sweep["grid"]):
        cells += _cells(sweep, grid)

    known_labels = set()
    named_axes = set()
    for labels, _ in cells:
        known_labels |= set(labels.values())
        named_axes |= {axis for axis, label in labels.items() if label in only}
    for label in only:
        require_known("label", label, sorted(known_labels))

    runs = {}
    for labels, layers in cells:
        # Labels of one axis are alternatives, and every axis that is named must match.
        if not all(labels.get(axis) in only for axis in named_axes):
            continue
        for seed in _seeds(sweep, layers, last, is_flag="seeds" in keys):
            runs[*labels.items(), seed] = _run(sweep, labels, [*layers, last], seed, as_plain(dataset_path))
    if not runs:
        raise InputError(f"{origin} has no run" + (f" with all of {', '.join(only)}." if only else "."))
    by_folder: dict[Path, Job] = {}
    for run in runs.values():
        for job in run.jobs:
            if by_folder.setdefault(job.folder, job) != job:
                raise InputError(f"Two jobs with different settings have the output_dir '{job.folder}'.")
    # The runs go seed by seed, so that a first whole comparison is ready early.
    seeds = list(dict.fromkeys(run.seed for run in runs.values()))
    return SweepPlan(sorted(runs.values(), key=lambda run: seeds.index(run.seed)), str(sweep.get("baseline", "grpo")))


def _seeds(sweep: dict[str, Any], layers: list[dict[str, Any]], overrides: dict[str, Any], is_flag: bool) -> list[int]:
    """A seed that is given anywhere is used, or the sweep is refused. `is_flag` says that `seeds` is not the file's."""
    command = _command([*layers, overrides])
    of_cell = _training_settings(layers, command).get("seed")
    overriding = _training_settings([overrides], command).get("seed")
    if overriding is not None and is_flag:
        raise InputError("Give the seeds either as seeds, or as seed in set.")
    if of_cell is not None and overriding is None and "seeds" in sweep and not is_flag:
        raise InputError("The sweep has seeds, and its grid or an option gives a seed too. Keep one of the two.")
    of_base = sweep["train" if command == "none" else command].get("seed")
    given = (overriding, sweep.get("seeds"), of_cell, of_base, _DEFAULT_SEED)
    seeds = as_plain(as_list(next(choice for choice in given if choice is not None)))
    for seed in seeds:
        require_positive(int, or_zero=True, seed=seed)
    return list(seeds)


def _resolved(sweep: dict[str, Any], origin: str, folder: Path, extending: tuple[Path, ...]) -> dict[str, Any]:
    """The sweep with the files that it names read in from `folder`, merged over the sweep that it extends."""
    for key in sweep:
        require_known(f"key in {origin}:", key, _KEYS)
    for key in _MAPPINGS:
        value: Any = sweep.get(key)
        is_file = key in _BASES and isinstance(value, str | os.PathLike)
        sweep[key] = read_config(folder / value) if is_file else inline_mapping(key, value)
    for name, given in sweep["steps"].items():
        step = inline_mapping(f"The step '{name}'", given)
        base = step.pop("base", None)
        sweep["steps"][name] = read_config(folder / base) | step if base else step
    if "extends" not in sweep:
        return sweep
    path = folder / sweep["extends"]
    if path.resolve() in extending:
        raise InputError(f"'{path}' extends itself.")
    parent = _resolved(read_config(path), f"'{path}'", path.parent, (*extending, path.resolve()))
    for axis, values in sweep["options"].items():
        sweep["options"][axis] = parent["options"].get(axis, {}) | inline_mapping(axis, values)
    return parent | sweep | {key: parent[key] | sweep[key] for key in _MAPPINGS}


def _cells(sweep: dict[str, Any], grid: Any) -> Iterator[tuple[dict[str, str], list[dict[str, Any]]]]:
    """Each combination's labels by axis, and the settings that they stand for."""

    def choice(axis: str, value: Any) -> tuple[str, dict[str, Any]]:
        if axis in sweep["options"]:
            require_known(axis, value, sweep["options"][axis])
            label = value
            settings = inline_mapping(f"The {axis} '{value}'", sweep["options"][axis][value])
        else:
            label = without_checksums(f"{axis}={_shown(value, without_secrets(as_plain({axis: value}))[axis])}")
            settings = {"variables": {axis: value}} if axis in sweep["variables"] else {axis: value}
        return re.sub(r"[^\w.=+-]+|^\.+", "_", label), settings

    axes = {}
    for axis, values in inline_mapping("grid", grid).items():
        axes[axis] = [choice(axis, value) for value in as_list(values)]
    for axis, choices in axes.items():
        if len({label for label, _ in choices}) < len(choices):
            raise InputError(f"Two values of '{axis}' in the grid have the same label. Name them under options.")
    for combination in itertools.product(*axes.values()):
        labels = {axis: label for axis, (label, _) in zip(axes, combination, strict=True)}
        # The seed names the run's own folder and is no label, so that runs can be paired by seed.
        labels.pop("seed", None)
        yield labels, [settings for _, settings in combination]


def _shown(value: Any, stored: Any) -> Any:
    """A value as it stands in a label. An object has its bare name and the settings that are not its defaults."""
    if isinstance(value, list | tuple):
        return list(map(_shown, value, stored))
    if isinstance(value, Mapping):
        return {key: _shown(part, stored[str(key)]) for key, part in value.items()}
    if not isinstance(stored, dict):
        return stored
    settings = (f"{key}={part}" for key, part in stored.items() if key != "name" and not key.endswith("_checksum"))
    return " ".join([stored["name"].rpartition(".")[2], *settings])[:100]


def _command(layers: Sequence[Mapping[str, Any]]) -> str:
    command = next((layer["command"] for layer in reversed(layers) if "command" in layer), "train")
    require_known("command", command, ("train", "sft", "none"))
    return str(command)


def _training_settings(layers: Sequence[Mapping[str, Any]], command: str) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for layer in layers:
        settings |= {k: v for k, v in layer.items() if k not in (*_BASES, "command", "variables", "needs")}
        settings |= inline_mapping(command, layer.get(command))
    return settings


def _run(
    sweep: dict[str, Any],
    labels: dict[str, str],
    layers: Sequence[Mapping[str, Any]],
    seed: int,
    dataset_path: str | None,
) -> PlannedRun:
    folder = Path(str(sweep["output_dir"]), *labels.values(), f"seed-{seed}")
    command = _command(layers)
    changed = _training_settings(layers, command)
    changed_in_eval: dict[str, Any] = {}
    for layer in layers:
        changed_in_eval |= inline_mapping("eval", layer.get("eval"))
    reserved = (changed.keys() & set(_SET_BY_THE_SWEEP)) | (changed_in_eval.keys() & {"model_name_or_path"})
    if reserved:
        raise InputError(
            f"The sweep sets each run's {min(reserved)} itself, so a grid, an option or set cannot give it."
        )
    training = sweep["train" if command == "none" else command] | changed
    evaluation = sweep["eval"] | changed_in_eval
    variables = dict(sweep["variables"])
    needs = []
    for layer in layers:
        variables |= inline_mapping("variables", layer.get("variables"))
        needs += as_list(layer.get("needs", []))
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
        settings = _filled(step, names)
        if step_command in ("train", "sft", "traces"):
            settings |= local
        jobs.append(Job(step_command, settings))
    training = _filled(training, names) | local | {"seed": seed, "output_dir": str(folder)}
    if command != "none":
        jobs.append(Job(command, training))
    if evaluation:
        model = training.get("model_name_or_path") if command == "none" else str(folder)
        place = {"model_name_or_path": model, "output_dir": str(folder / evaluation.get("output_dir", "eval"))}
        settings = {"seed": seed} | _episode_settings(training) | _filled(evaluation, names)
        jobs.append(Job("eval", settings | local | place))
    return PlannedRun(tuple(labels.values()), seed, folder, jobs)


def _episode_settings(training: Mapping[str, object]) -> dict[str, Any]:
    """An agent is evaluated as it was trained, unless the sweep's `eval` says otherwise."""
    if not (training.get("tools") or training.get("environment_factory")):
        return {}
    settings = {key: training[key] for key in _EPISODE_KEYS if key in training}
    if training.get("max_completion_length"):
        settings["max_new_tokens"] = training["max_completion_length"]
    return settings


def _filled(value: object, names: Mapping[str, object], filling: tuple[str, ...] = ()) -> Any:
    """The value with its placeholders filled. A text that is only a placeholder takes the type of what fills it."""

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
