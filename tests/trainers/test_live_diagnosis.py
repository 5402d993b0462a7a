"""`DiagnosisCallback` in stock trainers and in ours."""

import pytest
from trl import GRPOConfig, GRPOTrainer, RLOOConfig, RLOOTrainer

from tests import tiny
from trl_shaping import DiagnosisCallback, ShapedGRPOConfig, ShapedGRPOTrainer


def accuracy(completions, trainer_state, **kwargs):
    return [float(row < 14 - trainer_state.global_step / 2) for row in range(len(completions))]


def padding(completions, trainer_state, **kwargs):
    return [trainer_state.global_step / 10 + row % 2 / 10 for row in range(len(completions))]


def never(completions, **kwargs):
    return [0.0] * len(completions)


HACKED = {"max_steps": 16, "per_device_train_batch_size": 16, "max_completion_length": 2}


@pytest.mark.parametrize(
    ("trainer_class", "config_class", "callbacks"),
    [
        (GRPOTrainer, GRPOConfig, [DiagnosisCallback]),
        (RLOOTrainer, RLOOConfig, [DiagnosisCallback]),
        (ShapedGRPOTrainer, ShapedGRPOConfig, [DiagnosisCallback]),
        (ShapedGRPOTrainer, ShapedGRPOConfig, []),
    ],
)
def test_a_hack_is_named_once_before_the_run_ends(build, caplog, trainer_class, config_class, callbacks):
    build(trainer_class, config_class, [accuracy, padding], HACKED, callbacks=callbacks).train()
    (line,) = (line for line in caplog.messages if "(reward_hacking)" in line)
    assert int(line.removeprefix("At step ").partition(":")[0]) < 16
    assert "Pay padding only for correct answers" in line


@pytest.mark.parametrize(
    ("settings", "lines"), [({}, 1), ({"diagnose_while_training": False}, 0), ({"reward_weights": [1, 0]}, 0)]
)
def test_our_trainers_need_no_rollout_log(build, caplog, settings, lines):
    build(ShapedGRPOTrainer, ShapedGRPOConfig, [tiny.token_reward, never], {"max_steps": 5} | settings).train()
    assert caplog.text.count("never is 0 in all 5 logs") == lines


def test_a_resumed_run_counts_its_earlier_logs(build, tmp_path):
    rewards = [tiny.token_reward, never]
    build(GRPOTrainer, rewards=rewards, settings={"max_steps": 2, "save_strategy": "steps"}).train()
    build(GRPOTrainer, rewards=rewards, callbacks=[callback := DiagnosisCallback()]).train(
        str(tmp_path / "checkpoint-2")
    )
    assert "dead_reward" in callback.troubles
