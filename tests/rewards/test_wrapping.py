"""A reward function that returns the wrong kind of thing is named."""

import pickle
from functools import partial

import numpy as np
import pytest
import torch

from tests import tiny
from trl_shaping import ShapedGRPOTrainer
from trl_shaping.rewards import VANEReward
from trl_shaping.rewards.results import checked_scores

WRONG = [
    None,
    1.0,
    torch.tensor(1.0),
    "10101010",
    ["1"] * 8,
    [{"score": 1}] * 8,
    [["1"]] * 8,
    dict.fromkeys(range(8), 1),
]


@pytest.mark.parametrize("result", WRONG, ids=lambda result: repr(result)[:20])
def test_in_a_trainer_or_inside_another_reward(build, result):
    def judge(**kwargs):
        return result

    async def later(factor, **kwargs):
        return result

    for reward, name in ((judge, "judge"), (partial(later, 1), "later"), (VANEReward(judge, balance=1), "judge")):
        with pytest.raises(ValueError, match=f"'{name}' must return a list with a number or None for each of 8"):
            build(ShapedGRPOTrainer, rewards=[tiny.token_reward, reward]).train()


@pytest.mark.parametrize("kind", [list, tuple, iter, np.array, torch.tensor, lambda values: list(torch.tensor(values))])
def test_any_sequence_of_numbers_serves(kind):
    assert checked_scores("f", kind([True, 0.5, float("nan")]), 3) == [1, 0.5, None]


class Counting:
    calls = 0

    def __call__(self, completions, **kwargs):
        self.calls += 1
        return [0.0] * len(completions)


def test_the_trainers_reward_functions_are_still_the_users(build):
    trainer = build(ShapedGRPOTrainer, rewards=[reward := Counting(), tiny.token_reward], settings={"max_steps": 1})
    trainer.reward_funcs[0].calls = 10
    trainer.train()
    assert (trainer.reward_funcs, isinstance(trainer.reward_funcs[0], Counting)) == ([reward, tiny.token_reward], True)
    assert reward.calls == pickle.loads(pickle.dumps(trainer.reward_funcs))[0].calls == 11
