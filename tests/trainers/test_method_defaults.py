"""With no setting changed, the methods give sound advantages in large groups, beside other rewards and on code."""

import math

import pytest
import torch

from tests import tiny
from tests.files import write_jsonl
from trl_shaping import ShapedGRPOConfig, ShapedGRPOTrainer
from trl_shaping.analysis import read_rollouts, replay
from trl_shaping.methods import EARS, VANE, Groups, apply_methods

pytestmark = pytest.mark.filterwarnings("error::UserWarning:trl_shaping")


@pytest.mark.parametrize(
    ("size", "method", "scale", "largest"),
    [
        (8, EARS(), "group", 9.0),
        (16, EARS(), "group", 10),
        (32, EARS(), "group", 10),
        (32, EARS(max_advantage=20), "group", 20),
        (32, EARS(max_advantage=math.inf), "group", 3707),
        (32, EARS(), "none", 200),
        (32, EARS(max_advantage=20), "none", 20),
    ],
)
def test_ears_is_clipped_where_it_divides_by_the_std(size, method, scale, largest):
    rewards = torch.tensor([[100.0] + [-100] * (size - 1)])
    groups = Groups(rewards=rewards, uncertainty=torch.arange(float(size))[None], scale_rewards=scale)
    assert apply_methods(method, groups).max() == pytest.approx(largest, rel=0.01)


@pytest.fixture
def trained(build, tmp_path):
    """The log of one step, whose groups of four take `texts` in turn. Replay must agree with it."""

    def trained(methods, rewards, texts, **changes):
        settings = {"max_steps": 1, "per_device_train_batch_size": len(texts), "log_rollouts": True} | changes
        settings["max_completion_length"] = 20
        playing = {"methods": methods, "rollout_func": tiny.scripted(texts)}
        build(ShapedGRPOTrainer, ShapedGRPOConfig, rewards, settings, **playing).train()
        assert replay(tmp_path, {"own": "own"}).summary["max_change"]["own"] < 1e-6
        return read_rollouts(tmp_path)

    return trained


def passes(completions, **kwargs):
    return [float("1" in text) for text in completions]


def tidy(completions, **kwargs):
    return [None if "?" in text else float(" " in text) for text in completions]


@pytest.mark.parametrize(
    ("method", "alone"),
    [
        ("maxrl", [3, -1, -1, -1, 0, 0, 0, 0]),
        ({"name": "pass_at_k", "k": 2}, [1, -1 / 3, -1 / 3, -1 / 3, 0, 0, 0, 0]),
        ("weighted_reinforce", [0.1, -1, -1, -1, -1, -1, -1, -1]),
    ],
)
def test_a_method_that_goes_by_correctness_also_trains_the_other_rewards(trained, method, alone):
    texts = ["x=1", "x = 2", "x = 3", "x=?", "x = 2", "x=2", "x=2", "x=2"]
    assert list(trained([method], passes, texts)["advantage"]) == pytest.approx(alone)
    log = trained([method], [passes, tidy], texts, correctness_reward="passes", reward_weights=[3, 0.4])
    assert list(log["advantage"] - alone) == pytest.approx([-0.2, 0.2, 0.2, -0.2, 0.3, -0.1, -0.1, -0.1], abs=1e-6)


def test_replay_weights_the_other_rewards_of_a_file(tmp_path):
    row = {"prompt": "q", "completion": ["a", "b"], "accuracy": [1, 0], "style": [0, 1]}
    options = {"columns": {"reward": {"accuracy": 2, "style": 0.5}}, "correctness_reward": "accuracy"}
    result = replay(write_jsonl(tmp_path / "log.jsonl", [row]), {"maxrl": "maxrl"}, **options)
    assert list(result.rollouts["advantage/maxrl"]) == [0.75, -0.75]


CODE = ["x = 1", "x = 2", "x = 2", "x = 3"]
ONE_ANSWER = ["Answer: 1", "x = 2", "x = 3", "x = 4"]


def test_vane_uses_rsd_only_in_a_group_with_no_readable_answer(trained):
    novelty = trained([VANE(balance=1)], passes, CODE + ONE_ANSWER)["outcome_novelty"]
    assert list(novelty) == pytest.approx([3**0.5, *[3**-0.5] * 3, 0.75, 0.25, 0.25, 0.25], abs=1e-3)


@pytest.mark.parametrize(
    ("method", "on_code"),
    [
        ("explore", [0, -0.25, -0.25, 0]),
        ("repeat_penalty", [0, -0.25, -0.25, 0]),
        ("count_bonus", [0.1953, -0.1953, -0.1953, 0.1953]),  # 2/3 of 1 - 1/√2
    ],
)
def test_with_no_readable_answer_only_identical_texts_are_repeats(trained, tmp_path, method, on_code):
    log = trained([method], passes, CODE + ONE_ANSWER)
    terms = list(log["advantage"] - log["plain_advantage"])
    assert terms[:4] == pytest.approx(on_code, abs=1e-4)
    assert terms[5] == terms[6] == terms[7] < 0  # beside an answer, the unreadable ones are one class
    trained([], passes, CODE + ONE_ANSWER)
    replayed = replay(tmp_path, {"other": method}).rollouts["advantage/other"]
    assert list(replayed) == pytest.approx(list(log["advantage"]), abs=1e-6)


def test_ngrpo_does_not_push_up_a_level_group_above_its_maximum():
    with pytest.warns(UserWarning, match="A reward is above"):
        advantages = apply_methods("ngrpo", Groups(rewards=torch.tensor([[2.0, 2], [2, 0]])))
    assert advantages.flatten().tolist() == pytest.approx([0, 0, 0.5773, -1.1546], abs=1e-4)
