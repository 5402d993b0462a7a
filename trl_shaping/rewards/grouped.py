"""Rewards that see a whole group. Such a reward has `score_group`, which gives scores, a future or a coroutine."""

import asyncio
import inspect
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from functools import cache, partial, update_wrapper
from itertools import groupby
from typing import Any, NamedTuple

from .._utils.errors import InputError
from .._utils.names import named_parameters
from .._utils.ranks import gather, rank, world_size
from ..answers.transcript import Text
from .attributes import SOURCES, attribute_of
from .inputs import TRAINER_ARGUMENTS, ExactText, completion_texts
from .stock_trainer import calling_trainer
from .wrapping import RewardFunc, checked_scores, reward_name

Scores = list[float | None]


class RewardGroup(NamedTuple):
    """`completions` are as TRL gives them, `texts` as they were written, and `row` has the data's other columns."""

    prompt: Text
    completions: list[Text]
    texts: list[str]
    row: Mapping[str, Any]


def group_reward(function: Callable[..., Any]) -> RewardFunc:
    """Make a reward function of one that scores a whole group. It is called once for each group, on one rank.

    The result is an ordinary entry of `reward_funcs`. In stock `GRPOTrainer`, each group must lie on one rank.

    Args:
        function: `function(prompt, completions, **row)` returns a number or None for each completion. `row` has the
            other columns of the prompt's row. If the function is async, the groups are scored side by side.

    Examples:
        >>> @group_reward
        ... def shortest(prompt, completions, **row):
        ...     return [float(len(text) == min(map(len, completions))) for text in completions]
        >>> shortest(prompts=["q", "q"], completions=["ab", "c"])
        [0.0, 1.0]
    """
    parameters = inspect.signature(function).parameters.values()
    columns = list(named_parameters(function).values())[2:]
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)

    def score_group(group: RewardGroup) -> Any:
        row = {name: value for name, value in group.row.items() if takes_any or name in named_parameters(function)}
        return function(group.prompt, group.completions, **row)

    def reward(prompts: Sequence[Text], completions: Sequence[Text], **kwargs: Any) -> Scores:
        return scores_by_group(reward, prompts, completions, kwargs)

    # So that a config's arguments and the data's columns are checked against the function's.
    *first, last = inspect.signature(reward).parameters.values()
    signature = inspect.Signature([*first, *(column.replace(kind=column.KEYWORD_ONLY) for column in columns), last])
    update_wrapper(reward, function)
    vars(reward).update(score_group=score_group, __signature__=signature)
    reward.__name__ = reward_name(function)
    return reward


def is_group_reward(reward: Any) -> bool:
    return attribute_of(reward, "score_group") is not None


def score_whole_groups(
    rewards: Mapping[str, Any],
    prompts: Sequence[Text],
    rollouts: Sequence[ExactText],
    rows: Sequence[Mapping[str, Any]],
    group_size: int,
) -> dict[str, float]:
    """Fills in the `group_scores` of this rank's rollouts, and gives the metrics. Every rank must call this."""
    rewards = {name: reward for name, reward in rewards.items() if is_group_reward(reward)}
    if not rewards:
        return {}
    first = rank() * len(rollouts)
    everyone = gather([(rollout.completion, rollout.text) for rollout in rollouts])
    starts = range(-first % group_size, len(rollouts), group_size)
    leaders = gather([(prompts[i], rows[i], rollouts[i].source) for i in starts])
    calls = [
        (name, number)
        for name, reward in rewards.items()
        for number, (*_, source) in enumerate(leaders)
        if source in (attribute_of(reward, SOURCES) or [source])
    ]

    def group(number: int) -> RewardGroup:
        (prompt, row, _), start = leaders[number], number * group_size
        completions, texts = map(list, zip(*everyone[start : start + group_size], strict=True))
        return RewardGroup(
            prompt, completions, texts, {k: v for k, v in row.items() if k not in ("prompt", "completions")}
        )

    mine = calls[rank() :: world_size()]
    scores = dict(
        gather(list(zip(mine, _scored([(rewards[name], group(number)) for name, number in mine]), strict=True)))
    )
    for place, rollout in enumerate(rollouts, first):
        assert rollout.group_scores is not None
        for name in rewards:
            given = scores.get((name, place // group_size))
            rollout.group_scores[name] = given[place % group_size] if given else None
    unscored = {name: [set(given) == {None} for key, given in scores.items() if key[0] == name] for name in rewards}
    return {f"rewards/{name}/unscored_groups": sum(flags) / len(flags) for name, flags in unscored.items() if flags}


def scores_by_group(
    reward: Any, prompts: Sequence[Text], completions: Sequence[Text], kwargs: Mapping[str, Any]
) -> Scores:
    """For a call that none of our trainers has prepared. With no trainer, a run of equal prompts is a group."""
    if trainer := calling_trainer(kwargs):
        size = trainer.num_generations if trainer.model.training else trainer.num_generations_eval
        sizes, are_whole = [size] * (len(prompts) // size), len(prompts) % size == 0
    else:
        sizes, are_whole = [len(list(run)) for _, run in groupby(prompts)], world_size() == 1
    if not are_whole:
        raise InputError(
            f"The group reward '{reward_name(reward)}' needs whole groups, but here a group may lie on several ranks. "
            "Give it to ShapedGRPOTrainer as an entry of reward_funcs, or give each rank a multiple of num_generations."
        )
    texts, groups, start = completion_texts(prompts, completions, **kwargs), [], 0
    columns = {name: values for name, values in kwargs.items() if name not in TRAINER_ARGUMENTS}
    for size in sizes:
        row = {name: v[start] if isinstance(v, list) and len(v) == len(prompts) else v for name, v in columns.items()}
        part, start = slice(start, start + size), start + size
        groups.append(RewardGroup(prompts[part.start], list(completions[part]), texts[part], row))
    scores = _scored([(reward, group) for group in groups])
    if kwargs.get("log_metric") and scores:
        share = sum(set(given) == {None} for given in scores) / len(scores)
        kwargs["log_metric"](f"rewards/{reward_name(reward)}/unscored_groups", share)
    return [score for given in scores for score in given]


def _scored(calls: Sequence[tuple[Any, RewardGroup]]) -> list[Scores]:
    """Everything that can wait is started before any of it is waited for."""
    results = []
    for reward, group in calls:
        bound = reward.keywords if isinstance(reward, partial) else {}
        result = attribute_of(reward, "score_group")(group._replace(row={**group.row, **bound}))
        is_async = inspect.iscoroutine(result)
        results.append(asyncio.run_coroutine_threadsafe(result, _event_loop(os.getpid())) if is_async else result)
    return [
        checked_scores(reward_name(reward), result.result() if isinstance(result, Future) else result, len(group.texts))
        for (reward, group), result in zip(calls, results, strict=True)
    ]


@cache
def _event_loop(process: int) -> asyncio.AbstractEventLoop:
    """One that lasts, since a function's client is tied to the loop that it first ran in. A fork needs its own."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop
