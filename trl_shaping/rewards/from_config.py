"""Reward functions from the `reward_funcs` entries of a config."""

import difflib
import inspect
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from .._utils.errors import InputError, require_column, require_known
from .._utils.mistakes import Mistakes
from .._utils.names import check_arguments, named_parameters, resolve, split_entry, takes_key
from ..answers.choices import gold_choices
from ..answers.golds import GOLD_COLUMNS, find_golds
from ..answers.math.extraction import gold_math_answer
from .attributes import answer_kind, attribute_of
from .classifier import ClassifierReward
from .entries import RewardEntry, gate_places, is_reward_model, reward_name
from .entry_keys import ENTRY_KEYS, with_key
from .formats import json_schema_reward, regex_reward
from .inputs import TRAINER_ARGUMENTS
from .judge import JudgeReward
from .process import GatedProcessReward
from .vane import VANEReward, vane_math_reward, vane_set_reward
from .verifiable import (
    exact_set_reward,
    math_correctness_reward,
    set_correctness_reward,
    think_answer_format_reward,
)

# What `trl grpo` gives this factory, which its configs name with no arguments.
_TRLS_OVERLONG_LIMITS = {"max_completion_len": 1280, "soft_punish_cache": 256}


class _Parsed(NamedTuple):
    """`entry` has the class, the factory or the function that `arguments` are for."""

    entry: RewardEntry
    arguments: dict[str, Any]


def check_rewards(entries: Sequence[object], mistakes: Mistakes) -> None:
    """Notes what is wrong with a config's entries, without building any. That could load a model."""
    parsed = [_parse(entry, mistakes).entry for entry in entries]
    with mistakes.noted():
        gate_places(parsed)


def build_rewards(entries: Sequence[object]) -> list[RewardEntry]:
    mistakes = Mistakes()
    check_rewards(entries, mistakes)
    mistakes.raise_any()
    built = []
    for entry in entries:
        with mistakes.noted():
            built.append(build_reward(entry))
    mistakes.raise_any()
    return built


def build_reward(given: object) -> RewardEntry:
    """A class or a factory is called with the entry's arguments. A reward function has them bound."""
    mistakes = Mistakes()
    entry, arguments = _parse(given, mistakes)
    mistakes.raise_any()
    target = entry.function
    if is_reward_model(target):
        return entry
    if target is VANEReward and "base_reward" in arguments:
        arguments |= _base_rewards(arguments["base_reward"])
    if target is GatedProcessReward and "gate" in arguments:
        is_off = arguments["gate"] in (None, False, "none", "off")
        arguments["gate"] = None if is_off else plain_entry(arguments["gate"], "The process reward's gate").function
    function = target
    if _is_factory(target):
        function = target(**arguments)
    elif arguments:
        function = partial(target, **arguments)
    if entry.sources and isinstance(function, VANEReward):
        raise InputError("A VANEReward cannot have sources. Give them to the method vane instead.")
    return replace(entry, function=function)


def plain_entry(given: object, role: str) -> RewardEntry:
    """For a reward that is called outside a trainer's list, where the keys that change its values would be lost."""
    entry = build_reward(given)
    keys = {"sources": entry.sources, "clip": entry.clip, "only_if": entry.gate, "a schedule": entry.schedule}
    for key, value in keys.items():
        if value:
            raise InputError(f"{role} cannot have {key}, but {entry.name} has. Put it inside compose for that.")
    return with_models_as_functions([entry])[0]


def reward_entries(reward_funcs: object) -> list[RewardEntry]:
    """From a trainer's argument of that name. A string stays as it is, since to TRL it names a reward model."""
    if reward_funcs is None:
        return []
    entries = []
    for reward in reward_funcs if isinstance(reward_funcs, list | tuple) else [reward_funcs]:
        if isinstance(reward, Mapping):
            reward = build_reward(reward)
        elif not isinstance(reward, RewardEntry):
            reward = RewardEntry(reward, reward_name(reward))
        entries.append(reward)
    return entries


def with_models_as_functions(entries: Sequence[RewardEntry]) -> list[RewardEntry]:
    """For a caller other than `GRPOTrainer`, which alone can load and run a reward model."""
    return [
        replace(entry, function=ClassifierReward(entry.function)) if is_reward_model(entry.function) else entry
        for entry in entries
    ]


def _parse(given: object, mistakes: Mistakes) -> _Parsed:
    """After a mistake, the entry still has as much as could be read, so that the others can be checked against it."""
    if isinstance(given, RewardEntry):
        return _Parsed(given, {})
    entry = RewardEntry(None, str(given))
    arguments: dict[str, Any] = {}
    with mistakes.noted():
        name, arguments = split_entry("reward", given)
        entry = RewardEntry(None, name if isinstance(name, str) else reward_name(name))
        entry = replace(entry, function=_target(name))
    for key in ENTRY_KEYS:
        if key == "weight" or not takes_key(entry.function, key):
            with mistakes.noted():
                entry = with_key(entry, key, arguments.pop(key, None))
    if entry.name == "get_soft_overlong_punishment" and not arguments:
        arguments = dict(_TRLS_OVERLONG_LIMITS)
    if entry.function is not None:
        with mistakes.noted():
            _check_arguments(entry, arguments)
    return _Parsed(entry, arguments)


def _target(name: object) -> Any:
    """A name with a slash, or that of a model's folder, is a reward model."""
    if isinstance(name, str) and ("/" in name or os.path.isfile(os.path.join(name, "config.json"))):
        return name
    target = resolve("reward", name, built_in_rewards())
    if not callable(target):
        raise InputError(f"The reward '{name}' is not callable.")
    return target


def _check_arguments(entry: RewardEntry, arguments: Mapping[str, object]) -> None:
    target = entry.function
    parameters = set() if is_reward_model(target) else set(named_parameters(target))
    known = {*ENTRY_KEYS, *parameters} - TRAINER_ARGUMENTS
    is_factory = not is_reward_model(target) and _is_factory(target)
    for argument in arguments:
        # **kwargs would swallow a misspelt argument. A factory may use them, so there only our keys' slips are caught.
        if not is_factory or difflib.get_close_matches(str(argument), ENTRY_KEYS, cutoff=0.8):
            require_known(f"{entry.name} argument", argument, known)
    if is_factory:
        check_arguments(entry.name, target, arguments)
    for argument, check in (attribute_of(target, "checked_arguments") or {}).items():
        if argument in arguments:
            check(arguments[argument])


def check_data(entry: RewardEntry, dataset: Any, source_column: str | None = None) -> None:
    """Refuse a data set that lacks a column that the reward needs, or has a gold that it cannot read."""
    reward = entry.function
    name = entry.name
    if is_reward_model(reward):
        return
    if entry.sources:
        if source_column is None:
            raise InputError(f"{name} has sources, but no source_column says which source a row has.")
        require_column([source_column], dataset.column_names, "source_column")
        sources = dataset[source_column][:]
        dataset = dataset.select([row for row, source in enumerate(sources) if entry.serves(str(source))])
    for base in attribute_of(reward, "base_rewards") or ():
        check_data(RewardEntry(base, name), dataset)
    columns: Collection[str] = dataset.column_names
    for parameter in named_parameters(reward).values():
        if parameter.default is parameter.empty and parameter.name not in TRAINER_ARGUMENTS:
            require_column([parameter.name], columns, name)
    reference_column = attribute_of(reward, "reference_column")
    if reference_column:
        require_column([reference_column], columns, name)
    for column, check in (attribute_of(reward, "checked_arguments") or {}).items():
        if column not in columns:
            continue
        # TRL would pass the column, and so override the entry's value.
        if column in getattr(reward, "keywords", ()):
            raise InputError(f"{name} has a {column}, and so has the data. Keep one, or rename the column.")
        for value in {repr(value): value for value in dataset[column] if value is not None}.values():
            check(value)
    readers: Mapping[str, Callable[[object], object]] = {"choices": gold_choices, "math": gold_math_answer}
    read_gold = readers.get(answer_kind([reward]))
    if read_gold is None or attribute_of(reward, "base_rewards") is not None:
        return
    require_column(GOLD_COLUMNS, columns, name)
    gold_columns = {column: dataset[column][:] for column in GOLD_COLUMNS if column in columns}
    for row, gold in enumerate(find_golds(gold_columns, len(dataset)), start=1):
        try:
            if gold is not None:
                read_gold(gold)
        except InputError as error:
            raise InputError(
                f"{name} cannot grade row {row} of {'its sources' if entry.sources else 'the data'}. {error}"
            ) from error


def built_in_rewards() -> dict[str, Any]:
    import trl.rewards

    ours = (set_correctness_reward, exact_set_reward, think_answer_format_reward, math_correctness_reward)
    return (
        {"regex_reward": regex_reward, "json_schema_reward": json_schema_reward}
        | {name: getattr(trl.rewards, name) for name in trl.rewards.__all__ if not name.endswith("_rewards")}
        | {reward.__name__: reward for reward in (*ours, GatedProcessReward, JudgeReward, VANEReward)}
        | {"vane_math_reward": vane_math_reward, "vane_set_reward": vane_set_reward}
    )


def _base_rewards(entries: object) -> dict[str, Any]:
    listed = entries if isinstance(entries, list) else [entries]
    rewards = [plain_entry(entry, "The base rewards of a VANEReward") for entry in listed]
    weights = entry_weights(rewards)
    arguments: dict[str, object] = {"base_reward": [reward.function for reward in rewards]}
    if weights:
        arguments["reward_weights"] = weights
    return arguments


def entry_weights(rewards: Sequence[RewardEntry]) -> list[float] | None:
    """One weight for each reward, or None if no entry has one."""
    if all(reward.weight is None for reward in rewards):
        return None
    return [1.0 if reward.weight is None else float(reward.weight) for reward in rewards]


def _is_factory(target: Callable[..., Any]) -> bool:
    parameters = inspect.signature(target).parameters
    takes_rollouts = any(name in TRAINER_ARGUMENTS or p.kind is p.VAR_KEYWORD for name, p in parameters.items())
    return inspect.isclass(target) or not takes_rollouts
