"""A reward function is called as it was given, and all that it returns or logs stays on its rollout."""

import functools
import math
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from accelerate import PartialState
from datasets import Dataset
from trl import GRPOTrainer

from tests import tiny
from tests.mock_teacher import MockTeacher, completion
from tests.processes import on_ranks
from trl_shaping import ShapedGRPOConfig, ShapedGRPOTrainer
from trl_shaping.analysis import read_rollouts
from trl_shaping.rewards import JudgeReward, group_reward


def negated(reward):
    def wrapper(*args, **kwargs):
        return [-score for score in reward(*args, **kwargs)]

    return wrapper


@group_reward
def first_wins(prompt, completions, **row):
    return [float(place == 0) for place in range(len(completions))]


class NegatedJudge(JudgeReward):
    def __call__(self, prompts, completions, **kwargs):
        return [-score for score in super().__call__(prompts, completions, **kwargs)]


def first_mean_reward(build, trainer_class, reward, **more):
    trainer = build(trainer_class, rewards=reward, settings={"max_steps": 1}, **more)
    trainer.train()
    return trainer.state.log_history[0]["reward"]


@pytest.mark.parametrize("trainer_class", [GRPOTrainer, ShapedGRPOTrainer])
@pytest.mark.parametrize("reward", [negated(first_wins), functools.wraps(first_wins)(negated(first_wins))])
def test_a_decorator_around_a_group_reward_runs(build, trainer_class, reward):
    assert first_mean_reward(build, trainer_class, reward) == -0.25


def test_the_call_of_a_judges_subclass_runs(build):
    playing = {"train_dataset": Dataset.from_dict({"prompt": ["q1?", "q2?"]}), "rollout_func": tiny.scripted("abcd")}
    with MockTeacher() as server:
        server.script = lambda *_: completion('{"scores": {"1": 1, "2": 0.5, "3": 0.5, "4": 0}}')
        assert first_mean_reward(build, ShapedGRPOTrainer, NegatedJudge("judge", server.url), **playing) == -0.5
        server.shutdown()


def three_turns(prompts, trainer):
    encode = trainer.processing_class.encode
    return {
        "prompt_ids": list(map(encode, prompts)),
        "completion_ids": [encode("axbyc")] * len(prompts),
        "env_mask": [[1, 0, 1, 0, 1]] * len(prompts),
        "logprobs": None,
    }


def paying(turn_rewards):
    return lambda prompts, **_: turn_rewards * (len(prompts) // len(turn_rewards))


@pytest.mark.parametrize("kind", [list, tuple, np.array, torch.tensor])
def test_rewards_for_turns_start_at_the_first_turn_in_any_kind_of_sequence(build, tmp_path, kind):
    reward = paying([kind([1.0]), kind([0.0, 2.0]), 3.0, torch.tensor(4.0)])
    settings = {"max_steps": 1, "log_rollouts": True}
    build(ShapedGRPOTrainer, ShapedGRPOConfig, reward, settings, methods=["gigpo"], rollout_func=three_turns).train()
    logged = [row.tolist() for row in read_rollouts(tmp_path)["turn_rewards"][:4]]
    assert logged == [[1, 0, 0], [0, 2, 0], [0, 0, 3], [0, 0, 4]]


@pytest.mark.parametrize("score", [[math.inf, -math.inf], np.array([0, math.inf]), -math.inf], ids=str)
def test_an_infinite_reward_is_refused_also_for_a_turn(build, score):
    trainer = build(ShapedGRPOTrainer, rewards=paying([score]), methods=["gigpo"], rollout_func=three_turns)
    with pytest.raises(ValueError, match="returned an infinite reward"):
        trainer.train()


def echo(prompts, log_extra, **kwargs):
    log_extra("echo", list(prompts))
    return [0.0] * len(prompts)


def assert_extra_columns_stay_on_their_rows(model, folder, batch_size):
    """With a batch of one group, some batches have no row of the source."""
    rows = Dataset.from_dict({"prompt": [f"q{i}" for i in range(12)], "kind": ["other", "echoed", "other"] * 4})
    settings = {"source_column": "kind", "log_completions": True, "shuffle_dataset": False, "max_steps": 5}
    settings |= {"per_device_train_batch_size": batch_size // PartialState(cpu=True).num_processes}
    rewards = [{"name": echo, "sources": ["echoed"]}, tiny.token_reward]
    trainer = ShapedGRPOTrainer(model, rewards, ShapedGRPOConfig(**tiny.settings(folder, **settings)), rows)
    trainer.train()
    trainer.accelerator.wait_for_everyone()
    table = pd.concat(map(pd.read_parquet, sorted(Path(folder, "completions").iterdir())))
    is_echoed = table["prompt"].isin(["q1", "q4", "q7", "q10"])
    assert is_echoed.any()
    assert list(table["echo"][is_echoed]) == list(table["prompt"][is_echoed])
    assert table["echo"][~is_echoed].isna().all()


@pytest.mark.parametrize("batch_size", [4, 8])
def test_a_reward_with_sources_logs_extra_columns_on_its_own_rows(model, tmp_path, batch_size):
    assert_extra_columns_stay_on_their_rows(model, tmp_path, batch_size)


@pytest.mark.slow
def test_extra_columns_stay_on_their_rows_where_one_rank_has_no_row_of_the_source(model, tmp_path):
    on_ranks(2, "-m", __name__, model, tmp_path)
    assert list((tmp_path / "completions").iterdir())


if __name__ == "__main__":
    assert_extra_columns_stay_on_their_rows(*sys.argv[1:], batch_size=8)
