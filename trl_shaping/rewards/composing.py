"""`compose`: entries of `reward_funcs` as one reward function, for TRL's own trainers."""

import math
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import replace
from itertools import groupby
from typing import Any

import numpy as np
from transformers import TrainerState

from .._utils.background import in_background
from .._utils.errors import InputError, require_column
from .._utils.ranks import gather, world_size
from ..answers.transcript import Text
from ..rollouts.record import Rollouts
from ..runs.history import COMPOSED_REWARD, reward_metric
from .attributes import is_group_reward, is_plain_function
from .calling import RewardCalls, Totals, judged_tokens
from .entries import calling_order, gate_places, logged_names, reward_name
from .from_config import build_rewards, with_models_as_functions
from .inputs import completion_texts
from .stock_trainer import calling_trainer, group_size_of


def compose(entries: Sequence[object], source_column: str = "source") -> Callable[..., list[float | None]]:
    """Make one reward function of several entries, for stock `GRPOTrainer`, `RLOOTrainer` or `trl grpo`.

    It gives the weighted sum that our trainers would give. Each part's mean, std and weight are logged under
    `rewards/<label>/`, and its values go into TRL's table of completions.

    Args:
        entries: As in a config's `reward_funcs`: names, functions, or mappings with `name`, `label`, `weight`, `clip`,
            `only_if`, `sources` and the function's arguments.
        source_column: The column that says which source a row has, if any entry has `sources`.

    Examples:
        >>> reward = compose(
        ...     [
        ...         {"name": "math_correctness_reward", "label": "accuracy"},
        ...         {"name": "regex_reward", "pattern": "Answer: .*", "weight": 0.5, "only_if": "accuracy"},
        ...     ]
        ... )
        >>> reward(prompts=["1 + 1?"] * 2, completions=["Answer: 2", "Answer: 3"], answer=["2"] * 2)
        [1.5, 0.0]
    """
    return _ComposedReward(entries, source_column)


class _ComposedReward:
    reward_role = "other"

    def __init__(self, entries: Sequence[object], source_column: str) -> None:
        if isinstance(entries, str | Mapping) or not entries:
            raise InputError(f"compose takes a list of at least one reward, but got {entries!r:.100}.")
        self.__name__ = COMPOSED_REWARD
        given = build_rewards(entries)
        self._gates = gate_places(given)
        names = logged_names(given, [reward_name(entry.function) for entry in given])
        self._entries = [replace(e, name=name) for e, name in zip(with_models_as_functions(given), names, strict=True)]
        self._source_column = source_column

    def __call__(self, prompts: Sequence[Text], completions: Sequence[Text], **kwargs: Any) -> list[float | None]:
        weights = self._weights(kwargs.get("trainer_state"))
        rollouts = self._rollouts(prompts, completions, kwargs)
        calls = RewardCalls(rollouts, self._entries, self._gates)
        arguments = kwargs | {"prompts": list(prompts), "completions": list(completions)}
        started: dict[int, Future[Totals]] = {}
        for place in calling_order(self._gates, len(self._entries)):
            if self._gates.get(place) in started:
                started[self._gates[place]].result()
            if is_plain_function(self._entries[place].function):
                calls.call(place, **arguments)
            else:
                started[place] = in_background(calls.call_async(place, **arguments))
        for future in started.values():
            future.result()

        values = np.array([calls.totals[place] for place in range(len(self._entries))], dtype=float)
        if kwargs.get("log_metric"):
            self._log_metrics(kwargs["log_metric"], values, weights, rollouts)
        if kwargs.get("log_extra"):
            for entry, row in zip(self._entries, values, strict=True):
                kwargs["log_extra"](entry.name, row.tolist())
            for column, extras in calls.extra_columns.items():
                kwargs["log_extra"](column, extras)
        # As in TRL, None counts as 0 unless every reward gives it.
        total = np.nansum(values * np.array(weights)[:, None], axis=0)
        is_unscored = np.isnan(values).all(0)
        return [None if unscored else value for value, unscored in zip(total.tolist(), is_unscored, strict=True)]

    def _weights(self, state: TrainerState | None) -> list[float]:
        if state is None and any(entry.schedule for entry in self._entries):
            raise InputError("A scheduled weight needs the trainer's step, but no trainer_state was passed.")
        step, total_steps = (state.global_step, state.max_steps) if state else (0, 1)
        return [entry.weight_at(step, total_steps) for entry in self._entries]

    def _rollouts(self, prompts: Sequence[Text], completions: Sequence[Text], kwargs: Mapping[str, Any]) -> Rollouts:
        sources = None
        if any(entry.sources for entry in self._entries):
            require_column([self._source_column], kwargs, "A reward with sources")
            sources = list(map(str, kwargs[self._source_column]))
        return Rollouts(
            group_size=self._group_size(prompts, kwargs),
            completions=completions,
            texts=completion_texts(prompts, completions, **kwargs),
            sources=sources,
            notes=[{} for _ in completions],
        )

    def _group_size(self, prompts: Sequence[Text], kwargs: Mapping[str, object]) -> int:
        trainer = calling_trainer(kwargs)
        if trainer:
            return group_size_of(trainer)
        if not any(is_group_reward(entry.function) for entry in self._entries):
            return 1
        sizes = {len(list(run)) for _, run in groupby(prompts)}
        if len(sizes) != 1 or world_size() > 1:
            raise InputError("With no trainer, a group reward in compose needs runs of equal prompts, all of one size.")
        return sizes.pop()

    def _log_metrics(
        self, log_metric: Callable[[str, float], None], own: np.ndarray, weights: Sequence[float], rollouts: Rollouts
    ) -> None:
        """Logs over all ranks' rollouts. TRL would average the ranks' means, however many values each rank has."""
        values = np.concatenate(gather([own]), axis=1)
        for entry, row, weight in zip(self._entries, values, weights, strict=True):
            given = row[~np.isnan(row)]
            log_metric(reward_metric(entry.name), float(given.mean()) if len(given) else math.nan)
            log_metric(reward_metric(entry.name, "std"), float(given.std(ddof=1)) if len(given) > 1 else math.nan)
            log_metric(reward_metric(entry.name, "weight"), weight)
            if is_group_reward(entry.function) and (tokens := judged_tokens(rollouts, entry.name)):
                log_metric(reward_metric(entry.name, "tokens"), tokens)
