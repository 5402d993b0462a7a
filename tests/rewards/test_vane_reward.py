import json
import math
import pickle
import sys
from pathlib import Path

import pytest
import torch
import yaml
from trl import GRPOConfig, GRPOTrainer

from tests import tiny
from tests.processes import python
from tests.watching import assert_trained_on, watch
from trl_shaping.rewards import VANEReward, math_correctness_reward, set_correctness_reward, think_answer_format_reward


def test_worked_group_outside_a_trainer():
    reward = VANEReward(math_correctness_reward, num_generations=4, balance=1)
    completions = [f"Answer: {answer}" for answer in ("1/2", "0.5", "3", "", "1", "2", "3", "4")]
    scores = reward(prompts=["a"] * 4 + ["b"] * 4, completions=completions, answer=["0.5"] * 8)
    assert scores == [2, 2, -1.5, -1.5, 0, 0, 0, 0]


def test_the_weighted_total_is_shaped():
    rewards = [set_correctness_reward, think_answer_format_reward]
    reward = VANEReward(rewards, 2, reward_weights=[1, 0.5], balance=1)
    completions = ["<answer>A</answer>", "<think></think><answer>B</answer>"]
    assert reward(["q"] * 2, completions, answer=["A"] * 2) == [0.5 + 1, -0.5 - 1]


def test_an_unscored_rollout_stays_unscored():
    reward = VANEReward(lambda **_: [1.0, None, 0.0], 3, balance=1, answer_extractor=str)
    assert reward(["q"] * 3, ["a", "a", "b"]) == [2, None, -1]


def test_in_stock_trl_with_another_group_size_for_evaluation(model, embedder, tmp_path):
    reward = VANEReward(tiny.token_reward, 4, embedding_model=embedder, answer_extractor=tiny.parity_answer)
    args = GRPOConfig(**tiny.settings(tmp_path, num_generations_eval=8))
    trainer = GRPOTrainer(model, reward, args, tiny.prompts(), tiny.prompts(2))
    records = watch(trainer)
    trainer.train()
    assert_trained_on(records, 4, embedder=embedder)
    assert {"rewards/vane_token_reward/mean", "vane/base_reward", "vane/novelty"} <= trainer.state.log_history[0].keys()
    records.clear()
    trainer.evaluate()
    assert_trained_on(records, 8, embedder=embedder)


def test_a_group_size_that_is_not_the_trainers_is_refused(model, tmp_path):
    reward = VANEReward(tiny.token_reward, 2, balance=1)
    with pytest.raises(ValueError, match="num_generations=2, but the trainer 4"):
        GRPOTrainer(model, reward, GRPOConfig(**tiny.settings(tmp_path)), tiny.prompts()).train()


@pytest.mark.parametrize(
    ("size", "base", "message"),
    [
        (4, [1, 0, 1, 0], "not whole groups"),
        (3, [1, 0, 1, 0], "not whole groups"),
        (None, [1, 0, 1, 0], "must be given num_generations"),
        (2, [1, 0, math.inf, 0], "'<lambda>' returned an infinite"),
        (2, [1], "returned 1 rewards for 4"),
    ],
)
def test_a_bad_batch_is_refused(size, base, message):
    with pytest.raises(ValueError, match=message):
        VANEReward(lambda **_: base, size, balance=1)(["a", "a", "b", "b"], ["w", "x", "y", "z"])


async def async_reward(**kwargs):
    return []


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"intensty": 1}, "Did you mean 'intensity'"),
        ({"embedding_model": "policy"}, "use VANETrainer"),
        ({"reward_weights": [1, 2]}, "2 weight"),
        ({"base_reward": async_reward}, "plain reward functions"),
        ({"base_reward": torch.nn.Identity()}, "plain reward functions"),
    ],
)
def test_bad_arguments_are_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        VANEReward(**{"base_reward": math_correctness_reward} | arguments)


def test_pickles_without_its_embedder(embedder):
    reward = VANEReward(math_correctness_reward, 3, embedding_model=embedder)
    batch = {"prompts": ["q"] * 3, "completions": ["Answer: 1", "Answer: 2", "So, Answer: 3"], "answer": [1] * 3}
    scores, pickled = reward(**batch), pickle.dumps(reward)
    assert len(pickled) < 2000
    assert pickle.loads(pickled)(**batch) == scores != [1, 0, 0]


@pytest.mark.slow
def test_stock_trl_grpo_names_the_ready_instance(model, embedder, tmp_path):
    (tmp_path / "data").mkdir()
    rows = [json.dumps({"prompt": f"q{i}", "solution": str(i)}) for i in range(4)]
    (tmp_path / "data/train.jsonl").write_text("\n".join(rows))
    config = tiny.settings(tmp_path / "out", max_steps=1, save_strategy="steps", save_steps=1) | {
        "env": {"TRL_SHAPING_EMBEDDING_MODEL": embedder},
        "model_name_or_path": model,
        "dataset_name": str(tmp_path / "data"),
        "reward_funcs": ["trl_shaping.rewards.vane_math_reward"],
    }
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(config))
    python(Path(sys.executable).with_name("trl"), "grpo", "--config", tmp_path / "config.yaml")
    log = json.loads((tmp_path / "out/checkpoint-1/trainer_state.json").read_text())["log_history"][0]
    assert log["rewards/vane_math_correctness_reward/mean"] == log["vane/base_reward"] == 0
