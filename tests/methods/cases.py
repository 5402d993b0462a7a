"""The published methods with settings that suit a group of four, and groups that have every signal."""

import torch

from trl_shaping.methods import Groups

ENTRIES = {
    name: {"name": name, **settings}
    for name, settings in {
        "maxrl": {},
        "pass_at_k": {"k": 2},
        "weighted_reinforce": {},
        "ngrpo": {"max_reward": 2},
        "unlikeliness": {},
        "repeat_penalty": {},
        "explore": {},
        "count_bonus": {},
        "length_penalty": {},
        "zvp": {},
        "pods": {"keep": 3},
        "majority_vote": {},
        "live_tokens": {},
    }.items()
}


def group(rewards, *, answers=None, prompt="q", **fields):
    """One group. A reward of at least 1 is correct, and each letter of `answers` is an answer, with "-" for none."""
    rewards = torch.tensor([rewards], dtype=torch.float32)
    given = {name: torch.tensor([value]) if isinstance(value, list) else value for name, value in fields.items()}
    if answers is not None:
        ids = torch.tensor([list(map(ord, answers))])
        given |= {"answer_ids": ids, "answer_keys": ids, "readable": ids != ord("-"), "prompt_keys": [prompt]}
    return Groups(rewards=rewards, **{"correct": (rewards >= 1).float().where(~rewards.isnan(), torch.nan)} | given)


def with_signals(rewards, seed=0):
    """The fields of `Groups` for these rewards. Those above 0 are correct."""
    random = torch.Generator().manual_seed(seed)
    ids = torch.randint(3, rewards.shape, generator=random)
    return {
        "rewards": rewards,
        "correct": (rewards > 0).float().where(~rewards.isnan(), torch.nan),
        "logprobs": -torch.randint(4, rewards.shape, generator=random).float(),
        "lengths": torch.randint(1, 6, rewards.shape, generator=random),
        "answer_ids": ids,
        "answer_keys": ids,
        "readable": ids > 0,
        "texts": [[f"{g} {i}" for i in range(rewards.size(1))] for g in range(len(rewards))],
        "prompt_keys": [f"q{g}" for g in range(len(rewards))],
    }
