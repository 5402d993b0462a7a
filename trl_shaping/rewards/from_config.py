"""Reward functions from the `reward_funcs` entries of a config."""

import difflib
import inspect
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any

import torch

from .._utils.errors import InputError, require_column, require_known
from .._utils.names import call_with, named_parameters, resolve, split_entry, takes_sources
from ..answers.choices import gold_choices
from ..answers.golds import GOLD_COLUMNS, find_golds
from ..answers.math.extraction import gold_math_answer
from ..rollouts.sources import source_names
from .attributes import answer_kind, attribute_of
from .entries import RewardEntry, reward_name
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


def build_reward(entry: object) -> RewardEntry:
    """A class or a factory is called with the entry's arguments. A reward function has them bound."""
    name, arguments = split_entry("reward", entry)
    weight = arguments.pop("weight", None)
    if weight is not None and (
        isinstance(weight, bool) or not isinstance(weight, int | float) or not math.isfinite(weight)
    ):
        raise InputError(f"The weight of {name} must be a finite number, but got {weight!r}.")
    target = resolve("reward", name, built_in_rewards())
    name = name if isinstance(name, str) else reward_name(name)
    if not callable(target):
        raise InputError(f"The reward '{name}' is not callable.")
    sources = None if takes_sources(target) else source_names(arguments.pop("sources", None))
    if target is VANEReward and "base_reward" in arguments:
        arguments |= _base_rewards(arguments["base_reward"])
    if target is GatedProcessReward and "gate" in arguments:
        is_off = arguments["gate"] in (None, False, "none", "off")
        arguments["gate"] = None if is_off else build_reward(arguments["gate"]).function
    # **kwargs would swallow a misspelt argument. A factory may use them, so there only a misspelt weight is caught.
    is_factory = _is_factory(target)
    for argument in difflib.get_close_matches("weight", map(str, arguments), cutoff=0.8) if is_factory else arguments:
        require_known(f"{name} argument", argument, {"weight", *named_parameters(target)} - TRAINER_ARGUMENTS)
    function = (
        call_with(name, target, arguments) if is_factory else partial(target, **arguments) if arguments else target
    )
    if sources and isinstance(function, VANEReward):
        raise InputError("A VANEReward cannot have sources. Give them to the method vane instead.")
    if sources and isinstance(function, torch.nn.Module):
        raise InputError(f"The reward model '{name}' cannot have sources, because TRL runs it on the whole batch.")
    return RewardEntry(function, name, weight, sources)


def reward_entries(reward_funcs: Any) -> list[RewardEntry]:
    """From a trainer's argument of that name. A string stays as it is, since to TRL it names a reward model."""
    if reward_funcs is None:
        return []
    entries = []
    for reward in reward_funcs if isinstance(reward_funcs, list | tuple) else [reward_funcs]:
        if isinstance(reward, Mapping):
            reward = build_reward(reward)
        elif not isinstance(reward, RewardEntry):
            reward = RewardEntry(reward, reward_name(reward))
        if reward.weight is not None:
            raise InputError("In a trainer, the weights of reward_funcs go in the config's reward_weights.")
        entries.append(reward)
    return entries


def check_data(entry: RewardEntry, dataset: Any, source_column: str | None = None) -> None:
    """Refuse a data set that lacks a column that the reward needs, or has a gold that it cannot read."""
    reward = entry.function
    name = entry.name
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
        {name: getattr(trl.rewards, name) for name in trl.rewards.__all__ if not name.endswith("_rewards")}
        | {reward.__name__: reward for reward in (*ours, GatedProcessReward, JudgeReward, VANEReward)}
        | {"vane_math_reward": vane_math_reward, "vane_set_reward": vane_set_reward}
    )


def _base_rewards(entries: object) -> dict[str, Any]:
    rewards = [build_reward(entry) for entry in (entries if isinstance(entries, list) else [entries])]
    if any(reward.sources for reward in rewards):
        raise InputError("The base rewards of a VANEReward cannot have sources. Use the method vane instead.")
    weights = entry_weights(rewards)
    return {"base_reward": [reward.function for reward in rewards]} | ({"reward_weights": weights} if weights else {})


def entry_weights(rewards: Sequence[RewardEntry]) -> list[float] | None:
    """One weight for each reward, or None if no entry has one."""
    if all(reward.weight is None for reward in rewards):
        return None
    return [1.0 if reward.weight is None else float(reward.weight) for reward in rewards]


def _is_factory(target: Callable[..., Any]) -> bool:
    parameters = inspect.signature(target).parameters
    takes_rollouts = any(name in TRAINER_ARGUMENTS or p.kind is p.VAR_KEYWORD for name, p in parameters.items())
    return inspect.isclass(target) or not takes_rollouts
