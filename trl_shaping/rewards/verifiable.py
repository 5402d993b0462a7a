"""Correctness and format rewards.

An unreadable answer is wrong, never None: TRL would count None as 0, which beats -1. Only a row with no gold gets None.
"""

from collections.abc import Callable, Sequence

from .._utils.errors import InputError
from .._utils.ranks import world_size
from ..answers.choices import extract_choices, gold_choices, option_letters
from ..answers.math.verdicts import grade_maths
from ..answers.tags import is_think_answer_format
from ..answers.transcript import Text
from ..tasks.prompts import question_of
from .attributes import described
from .inputs import completion_texts, require_golds


@described(reward_role="correctness", answer_kind="choices")
def set_correctness_reward(
    prompts: Sequence[Text] | None = None,
    completions: Sequence[Text] = (),
    *,
    letters: str | Sequence[str | None] | None = None,
    **kwargs: object,
) -> list[float | None]:
    """1 for the gold set of options, -0.5 for a non-empty strict subset of it, and -1 otherwise.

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
    texts = completion_texts(prompts, completions, **kwargs)
    # A group's rollouts share their gold, so each distinct gold is read once.
    gold_sets: dict[str, frozenset[str]] = {}
    scores: list[float | None] = []
    for text, gold, own_letters, prompt in zip(texts, golds, row_letters, prompts or [""] * len(golds), strict=True):
        if gold is None:
            scores.append(None)
            continue
        if repr(gold) not in gold_sets:
            gold_sets[repr(gold)] = gold_choices(gold)
        scores.append(_set_score(text, gold_sets[repr(gold)], own_letters, prompt))
    return scores


@described(reward_role="correctness", answer_kind="choices")
def exact_set_reward(
    prompts: Sequence[Text] | None = None,
    completions: Sequence[Text] = (),
    *,
    letters: str | Sequence[str | None] | None = None,
    **kwargs: object,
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
    prompts: Sequence[Text] | None = None, completions: Sequence[Text] = (), **kwargs: object
) -> list[float]:
    """1 for one block of reasoning and then one answer block, with only white space around them, and -1 otherwise.

    Args:
        prompts: The prompts, as strings or chats.
        completions: The completions, as strings or chats.
        **kwargs: The other arguments that TRL gives a reward function.
    """
    return [1.0 if is_think_answer_format(text) else -1.0 for text in completion_texts(prompts, completions, **kwargs)]


@described(reward_role="correctness", answer_kind="math")
def math_correctness_reward(
    prompts: Sequence[Text] | None = None,
    completions: Sequence[Text] = (),
    *,
    log_metric: Callable[[str, float], None] | None = None,
    strict: bool = False,
    **kwargs: object,
) -> list[float | None]:
    """1 if the final answer equals the gold, and 0 otherwise, also if it hits the grader's time or memory limit.

    Args:
        prompts: The prompts, as strings or chats.
        completions: The completions, as strings or chats.
        log_metric: TRL's function for logging a metric. It gets the number of answers that hit a limit.
        strict: Pay an answer only if each word in it is a known unit, or is in the gold or the question.
        **kwargs: The data's columns. The gold is `answer`, or else `solution`.

    Examples:
        >>> math_correctness_reward(completions=["Answer: 1/2"], answer=["0.5"])
        [1.0]
    """
    golds = require_golds("math_correctness_reward", kwargs, len(completions))
    texts = completion_texts(prompts, completions, log_metric=log_metric, **kwargs)
    graded = [i for i, gold in enumerate(golds) if gold is not None]
    questions = [question_of(prompts[i]) if prompts else "" for i in graded]
    results = grade_maths([texts[i] for i in graded], [golds[i] for i in graded], questions, strict is True)
    verdicts = {i: verdict for i, (_, verdict) in zip(graded, results, strict=True)}
    if log_metric is not None:
        # TRL averages over ranks, so this makes it the batch's total.
        log_metric("math/grader_failures", world_size() * list(verdicts.values()).count(None))
    return [float(bool(verdicts[i])) if i in verdicts else None for i in range(len(texts))]


def _set_score(text: str, gold: frozenset[str], letters: str | None, prompt: Text) -> float:
    letters = "".join(letters or option_letters(gold)).upper()
    if not gold <= set(letters):
        raise InputError(f"The gold {', '.join(sorted(gold))} is not among the option letters {letters}.")
    chosen = extract_choices(text, letters, prompt)
    if chosen == gold:
        return 1.0
    return -0.5 if chosen and chosen < gold else -1.0
