"""Explore against hand-worked values. test_shared_rules.py has the rules that it shares with the other methods."""

import pytest
import torch

from trl_shaping.functional import grpo_advantages
from trl_shaping.methods import Explore, Groups, apply_methods

from .cases import group, with_signals


def change(groups, **settings):
    return apply_methods([Explore(**settings)], groups) - grpo_advantages(groups.rewards)


@pytest.mark.parametrize(
    ("rewards", "answers", "settings", "expected"),
    [
        ([1, 0, 0, 0], "abbc", {}, [0, -1 / 4, -1 / 4, 0]),
        ([0, 0, 0, 0], "bbb-", {"penalty": 2}, [-1, -1, -1, 0]),
        ([1, 1, 1, 0], "aabc", {}, [-1 / 12, -1 / 12, 1 / 6, 0]),
        ([1, 1, 1, 1], "aaab", {"variety": 2}, [-1 / 4, -1 / 4, -1 / 4, 3 / 4]),
        ([1, 1, 0, 0], "abbb", {}, [0, 0, -1 / 4, -1 / 4]),  # a copy with another verdict does not count
    ],
)
def test_by_hand(rewards, answers, settings, expected):
    assert change(group(rewards, answers=answers), **settings)[0].tolist() == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("size", [3, 7, 64])
def test_a_group_with_its_one_right_answer_throughout_stays_exactly_0_and_can_be_skipped(size):
    assert not change(group([1] * size, answers="a" * size), variety=0.3).any()


def test_right_rollouts_keep_their_sum_and_stay_above_the_wrong():
    rewards = (
        torch.rand(500, 8, generator=torch.Generator().manual_seed(0)) < torch.linspace(0, 1, 500)[:, None]
    ).float()
    groups = Groups(**with_signals(rewards))
    assert (change(groups) * rewards).sum(1).abs().max() < 1e-5
    for scale in ("group", "none"):
        result = apply_methods(["explore"], Groups(**with_signals(rewards), scale_rewards=scale))
        assert (result.where(rewards == 1, torch.inf).amin(1) > result.where(rewards == 0, -torch.inf).amax(1)).all()


def test_a_negative_setting_is_refused():
    with pytest.raises(ValueError, match="variety must be a number of at least 0"):
        Explore(variety=-1)
