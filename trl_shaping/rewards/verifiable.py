"""Correctness and format rewards.

An unreadable answer is wrong, never None: TRL would count None as 0, which beats -1. Only a row with no gold gets None.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, TypeVar

from .._utils.errors import InputError
from .._utils.ranks import world_size
from ..answers.choices import extract_choices, gold_choices, option_letters
from ..answers.math_extraction import extract_math_answer, gold_math_answer
from ..answers.math_grader import shared_grader
from ..answers.tags import is_think_answer_format
from ..answers.transcript import Text
from .inputs import completion_texts, require_golds

T = TypeVar("T")


def set_correctness_reward(
    prompts: Sequence[Text] | None = None,
    completions: Sequence[Text] = (),
    *,
    letters: str | Sequence[str | None] | None = None,
    **kwargs: Any,
) -> list[float | None]:
    """Reward a choice of options: 1 for the gold set, -0.5 for a non-empty strict subset of it, and -1 otherwise.

    Args:
        prompts: The prompts, as strings or chats.
        completions: The completions, as strings or chats.
        letters: The option letters, for all rows or as a column. By default A to J are read.
        **kwargs: The data's columns. The gold is `answer`, or else `solution`.

    Examples:
        >>> set_correctness_reward(completions=["<answer>A</answer>"], answer=["A, C"])
        [-0.5]
    """
    golds = require_golds("set_correctness_reward", kwargs, len(completions))
    row_letters = [letters] * len(completions) if letters is None or isinstance(letters, str) else letters
    rows = zip(
        completion_texts(prompts, completions, **kwargs),
        golds,
        row_letters,
        prompts or [""] * len(golds),
        strict=True,
    )
    read_golds = _each_read_once(gold_choices, golds)
    return [None if gold is None else _set_score(text, read_golds[repr(gold)], *row) for text, gold, *row in rows]


def exact_set_reward(
    prompts: Sequence[Text] | None = None,
    completions: Sequence[Text] = (),
    *,
    letters: str | Sequence[str | None] | None = None,
    **kwargs: Any,
) -> list[float | None]:
    """1 for the gold set of options, and 0 otherwise. With a weight of 0, it logs exact match.

    Args:
        prompts: The prompts, as strings or chats.
        completions: The completions, as strings or chats.
        letters: The option letters, for all rows or as a column. By default A to J are read.
        **kwargs: The data's columns. The gold is `answer`, or else `solution`.
    """
    scores = set_correctness_reward(prompts, completions, letters=letters, **kwargs)
    return [None if score is None else float(score == 1) for score in scores]


def think_answer_format_reward(
    prompts: Sequence[Text] | None = None, completions: Sequence[Text] = (), **kwargs: Any
) -> list[float]:
    """1 for exactly one think block and then one answer block, with only white space around them, and -1 otherwise.

    Args:
        prompts: The prompts, as strings or chats.
        completions: The completions, as strings or chats.
        **kwargs: The other arguments that TRL gives a reward function.
    """
    return [1.0 if is_think_answer_format(text) else -1.0 for text in completion_texts(prompts, completions, **kwargs)]


def math_correctness_reward(
    prompts: Sequence[Text] | None = None,
    completions: Sequence[Text] = (),
    *,
    log_metric: Callable[[str, float], None] | None = None,
    **kwargs: Any,
) -> list[float | None]:
    """1 if the final answer equals the gold, and 0 otherwise, also if it hits the grader's time or memory limit.

    Args:
        prompts: The prompts, as strings or chats.
        completions: The completions, as strings or chats.
        log_metric: TRL's function for logging a metric. It gets the number of answers that hit a limit.
        **kwargs: The data's columns. The gold is `answer`, or else `solution`.

    Examples:
        >>> math_correctness_reward(completions=["Answer: 1/2"], answer=["0.5"])
        [1.0]
    """
    golds = require_golds("math_correctness_reward", kwargs, len(completions))
    texts = completion_texts(prompts, completions, **kwargs)
    read_golds = _each_read_once(gold_math_answer, golds)
    answers = {text: extract_math_answer(text) or "" for text in set(texts)}
    pairs = {i: (read_golds[repr(gold)], answers[texts[i]]) for i, gold in enumerate(golds) if gold is not None}
    verdicts = dict(zip(pairs, shared_grader.grade(list(pairs.values())), strict=True))
    if log_metric is not None:
        # TRL averages over ranks, so this makes it the batch's total.
        log_metric("math/grader_failures", world_size() * list(verdicts.values()).count(None))
    return [float(bool(verdicts[i])) if i in verdicts else None for i in range(len(texts))]


def answer_kind(reward_funcs: Iterable[Any]) -> str:
    """How these rewards read answers: "choices", "math", or "auto" if they do both or neither."""
    kinds = {_answer_kind(reward) for reward in reward_funcs} - {"auto"}
    return kinds.pop() if len(kinds) == 1 else "auto"


def _answer_kind(reward: Any) -> str:
    if isinstance(reward, partial):
        return _answer_kind(reward.func)
    if reward is set_correctness_reward or reward is exact_set_reward:
        return "choices"
    return "math" if reward is math_correctness_reward else answer_kind(getattr(reward, "base_rewards", ()))


def _each_read_once(read: Callable[[Any], T], golds: Iterable[Any]) -> dict[str, T]:
    """By the gold's repr, since a gold may be a list."""
    return {key: read(gold) for key, gold in {repr(gold): gold for gold in golds if gold is not None}.items()}


def _set_score(text: str, gold: frozenset[str], letters: Any, prompt: Any) -> float:
    letters = "".join(letters or option_letters(gold)).upper()
    if not gold <= set(letters):
        raise InputError(f"The gold {', '.join(sorted(gold))} is not among the option letters {letters}.")
    chosen = extract_choices(text, letters, prompt)
    if chosen == gold:
        return 1.0
    return -0.5 if chosen and chosen < gold else -1.0
