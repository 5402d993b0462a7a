"""Which of a log's rollouts are right."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from numpy.typing import NDArray

from ..rollouts.log import REWARD_PREFIX, StoredBatch
from ..rollouts.scoring import CORRECTNESS, Correctness, find_correctness, roles_in_log

_NAMED_LIKE_CORRECTNESS = re.compile(r"(?!vane_)(.*_)?(correctness|accuracy)(_.*)?")


def correctness_rule(notes: Mapping[str, Any], rewards: Sequence[str]) -> Correctness | None:
    """The run's rule. Where it had none, or the log does not hold it, the likeliest of the rewards with these names."""
    if notes.get("correctness"):
        return Correctness(**notes["correctness"])
    roles = roles_in_log(notes, rewards)
    likely = [name for name in rewards if roles.get(name) == CORRECTNESS]
    if "roles" not in notes:
        likely += filter(_NAMED_LIKE_CORRECTNESS.fullmatch, rewards)
    if likely:
        return Correctness(likely[0])
    return None if "correctness" in notes else find_correctness(dict.fromkeys(rewards, 1), roles, None, 1)


def correctness_of(batch: StoredBatch) -> tuple[NDArray[Any], NDArray[Any]]:
    """By group: each rollout's score from the correctness reward, and 1 if that reaches the threshold. Or else NaN."""
    if (rule := correctness_rule(batch.notes, batch.reward_names)) is None:
        return batch.unknown(), batch.unknown()
    by_function = {name: torch.tensor(batch.grouped(REWARD_PREFIX + name)) for name in rule.rewards}
    return rule.scores(by_function).numpy(), rule.of(by_function).numpy()
