"""The texts and the golds among a reward function's arguments."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from .._utils.errors import require_column
from ..answers.golds import GOLD_COLUMNS, find_golds
from ..answers.transcript import Text, rebuild_completion
from .stock_trainer import calling_trainer, decoded_texts

# Our trainers pass these keywords beside TRL's.
# This one has an `ExactText` for each rollout.
EXACT_TEXT = "exact_completion"
# This one tells a group reward the size of the whole groups that it is given.
GROUP_SIZE = "whole_groups_of"
# This one gives a group reward a function that takes a `Note` or None for each rollout.
KEEP_NOTES = "keep_notes"
_TRL_ARGUMENTS = (
    "prompts",
    "completions",
    "completion_ids",
    "trainer_state",
    "log_extra",
    "log_metric",
    "environments",
)
TRAINER_ARGUMENTS = frozenset({*_TRL_ARGUMENTS, EXACT_TEXT, GROUP_SIZE, KEEP_NOTES})


class ExactText(NamedTuple):
    """What the model wrote, and the entry of `completions` that TRL made of it."""

    text: str
    completion: Text


def completion_texts(prompts: Sequence[Text] | None, completions: Sequence[Text], **kwargs: object) -> list[str]:
    """The text of each completion, from a reward function's arguments.

    In our trainers, `GRPOTrainer` and `RLOOTrainer` it is exactly what the model wrote, special tokens included.
    Elsewhere it is rebuilt from `completions`. It starts with `<think>` if the prompt is seen to end with that.

    Args:
        prompts: The reward function's argument of that name.
        completions: The reward function's argument of that name.
        **kwargs: All its other arguments.
    """
    prompts = prompts or [""] * len(completions)
    rows = zip(prompts, completions, _exact_texts(prompts, completions, kwargs), strict=True)
    return [rebuild_completion(prompt, completion) if text is None else text for prompt, completion, text in rows]


def _exact_texts(prompts: Sequence[Text], completions: Sequence[Text], kwargs: Mapping[str, Any]) -> list[str | None]:
    """Each completion as it was sampled, or None if that is not known.

    If a wrapper has edited a completion and passed its kwargs on, the edited text is the one to judge.
    """
    exact: Sequence[ExactText] = kwargs.get(EXACT_TEXT) or []
    if len(exact) == len(completions):
        return [one.text if one.completion == given else None for one, given in zip(exact, completions, strict=True)]
    trainer = calling_trainer(kwargs)
    completion_ids = kwargs.get("completion_ids") or []
    if trainer and len(completion_ids) == len(completions):
        return decoded_texts(trainer, prompts, completions, completion_ids)
    return [None] * len(completions)


def require_golds(reward_name: str, arguments: Mapping[str, object], count: int) -> list[Any]:
    require_column(GOLD_COLUMNS, [name for name in arguments if name not in TRAINER_ARGUMENTS], reward_name)
    return find_golds(arguments, count)
