"""Rollouts with given lengths and rewards, so that the update can be timed apart from generation."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from datasets import Dataset
from trl import GRPOTrainer

GROUP_SIZE = 8
# A completion's first token says which reward it gets.
_WRONG = 2
_RIGHT = 3
_VOCABULARY = 64


class Group(NamedTuple):
    prompt_length: int
    lengths: Sequence[int]
    rewards: Sequence[bool]


@dataclass(frozen=True)
class FixedRollouts:
    """A `rollout_func` that gives random tokens."""

    groups: Sequence[Group]

    def __call__(self, prompts: Sequence[str], trainer: GRPOTrainer) -> dict[str, Any]:
        prompt_ids = []
        completion_ids = []
        for row, prompt in enumerate(prompts, trainer.accelerator.process_index * len(prompts)):
            group = self.groups[int(prompt)]
            place = row % GROUP_SIZE
            prompt_ids.append(_tokens(group.prompt_length, int(prompt)))
            first = _RIGHT if group.rewards[place] else _WRONG
            completion_ids.append([first, *_tokens(group.lengths[place] - 1, int(prompt), place + 1)])
        return {"prompt_ids": prompt_ids, "completion_ids": completion_ids, "logprobs": None}

    def dataset(self) -> Dataset:
        return Dataset.from_dict({"prompt": list(map(str, range(len(self.groups))))})

    def distinct_tokens(self, are_all_live: bool) -> int:
        live = (group for group in self.groups if are_all_live or len(set(group.rewards)) > 1)
        return sum(group.prompt_length + sum(group.lengths) for group in live)


def _tokens(count: int, *seed: int) -> list[int]:
    return list(map(int, np.random.default_rng(seed).integers(_RIGHT + 1, _VOCABULARY, count)))


def fixed_reward(completion_ids: Sequence[Sequence[int]], **kwargs: object) -> list[float]:
    return [float(ids[0] == _RIGHT) for ids in completion_ids]


def log_normal(seed: int, *, groups: int, prompt: int, median: int, cap: int, half_equal: bool = True) -> list[Group]:
    """With a spread of 0.8 in the logarithm. If `half_equal`, every other group has equal rewards."""
    lengths = np.random.default_rng(seed).lognormal(np.log(median), 0.8, (groups, GROUP_SIZE)).clip(1, cap).astype(int)
    return [
        Group(prompt, group, [i % 2 == 0 and not (half_equal and number % 2) for i in range(GROUP_SIZE)])
        for number, group in enumerate(lengths.tolist())
    ]
