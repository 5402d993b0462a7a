"""Rewards that see a whole group. Such a reward has `score_group`, which gives scores or a coroutine."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from functools import update_wrapper
from itertools import chain, groupby
from typing import Any, NamedTuple

from .._utils.background import in_background
from .._utils.errors import InputError
from .._utils.names import named_parameters
from .._utils.ranks import world_size
from ..answers.transcript import Text
from ..rollouts.record import Note
from .entries import reward_name
from .inputs import GROUP_SIZE, KEEP_NOTES, TRAINER_ARGUMENTS, completion_texts
from .results import RewardFunc, checked_scores, totals
from .stock_trainer import calling_trainer, group_size_of

Scores = list[float | None]


class RewardGroup(NamedTuple):
    """`completions` are as TRL gives them, `texts` as they were written, and `row` has the data's other columns."""

    prompt: Text
    completions: list[Text]
    texts: list[str]
    row: Mapping[str, Any]


class Judgement(NamedTuple):
    """What a judge's `score_group` gives."""

    scores: Scores
    note: Note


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

    def reward(prompts: Sequence[Text], completions: Sequence[Text], **kwargs: object) -> Scores:
        return scores_by_group(reward, prompts, completions, kwargs)

    # With this signature, a config's arguments and the data's columns are checked against the function's.
    *first, last = inspect.signature(reward).parameters.values()
    keywords = [column.replace(kind=column.KEYWORD_ONLY) for column in columns]
    signature = inspect.Signature([*first, *keywords, last])
    update_wrapper(reward, function)
    vars(reward).update(score_group=score_group, __signature__=signature)
    reward.__name__ = reward_name(function)
    return reward


def scores_by_group(
    reward: Any, prompts: Sequence[Text], completions: Sequence[Text], kwargs: Mapping[str, Any]
) -> list[Any]:
    """A group reward's call in TRL's form."""
    name = reward_name(reward)
    groups = list(_groups(name, prompts, completions, kwargs))
    by_group = []
    notes: list[Note | None] = []
    for group, result in zip(groups, _results(reward, groups), strict=True):
        given, note = result if isinstance(result, Judgement) else (result, None)
        by_group.append(checked_scores(name, given, len(group.texts)))
        notes.append(note)
    scores = list(chain(*by_group))
    # Our trainers take a list for a rollout's turns, and log the metrics themselves.
    if GROUP_SIZE in kwargs:
        if KEEP_NOTES in kwargs:
            kwargs[KEEP_NOTES](note for group, note in zip(groups, notes, strict=True) for _ in group.texts)
        return scores
    if kwargs.get("log_metric") and by_group:
        unscored = [all(score is None for score in group_scores) for group_scores in by_group]
        kwargs["log_metric"](f"rewards/{name}/unscored_groups", sum(unscored) / len(unscored))
        tokens = sum(note.tokens for note in notes if note)
        if tokens:
            # TRL averages over the ranks, so this makes it the batch's total.
            kwargs["log_metric"](f"rewards/{name}/tokens", world_size() * tokens)
    return totals(scores)


def _results(reward: Any, groups: Sequence[RewardGroup]) -> list[Any]:
    """Each group's result. All groups are started before any is waited for."""
    started = []
    try:
        for group in groups:
            result = reward.score_group(group)
            started.append(in_background(result) if inspect.iscoroutine(result) else result)
        return [result.result() if isinstance(result, Future) else result for result in started]
    # After an error or Ctrl-C, the other groups' requests must not go on.
    finally:
        for result in started:
            if isinstance(result, Future):
                result.cancel()


def _groups(
    name: str, prompts: Sequence[Text], completions: Sequence[Text], kwargs: Mapping[str, object]
) -> Iterator[RewardGroup]:
    texts = completion_texts(prompts, completions, **kwargs)
    start = 0
    for size in _group_sizes(name, prompts, kwargs):
        row = {}
        for column, values in kwargs.items():
            if column not in TRAINER_ARGUMENTS:
                row[column] = values[start] if isinstance(values, list) and len(values) == len(prompts) else values
        part = slice(start, start + size)
        yield RewardGroup(prompts[start], list(completions[part]), texts[part], row)
        start += size


def _group_sizes(name: str, prompts: Sequence[Text], kwargs: Mapping[str, Any]) -> list[int]:
    """With no trainer, a run of equal prompts is a group."""
    size = kwargs.get(GROUP_SIZE)
    if size is None and (trainer := calling_trainer(kwargs)):
        size = group_size_of(trainer)
    if size is None and world_size() == 1:
        return [len(list(run)) for _, run in groupby(prompts)]
    if size is None or len(prompts) % size:
        raise InputError(
            f"The group reward '{name}' needs whole groups, but here a group may lie on several ranks. Give it to "
            "ShapedGRPOTrainer as an entry of reward_funcs, with functools.wraps on any decorator, or give each rank "
            "a multiple of num_generations."
        )
    return [size] * (len(prompts) // size)
