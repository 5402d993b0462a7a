"""What a run records of its rollouts is what the analyses read back."""

import json
import subprocess
import sys
from itertools import count

import pytest
from datasets import Dataset

from tests import tiny
from tests.analysis.logs import write_log
from trl_shaping import ShapedGRPOConfig, ShapedGRPOTrainer
from trl_shaping.analysis import diagnose, read_rollouts, replay


def test_what_reset_adds_to_the_prompt_is_in_the_log_and_in_the_prompts_key(model, tmp_path):
    resets = count()

    class Rooms:
        def reset(self, **row):
            return f" Room {next(resets) // 4}."

        def look(self) -> str:
            """Looks around."""
            return "Nothing."

    policy, tokenizer = tiny.tool_user(model)
    settings = {"max_steps": 2, "per_device_train_batch_size": 4, "log_rollouts": True}
    ShapedGRPOTrainer(
        policy,
        tiny.token_reward,
        ShapedGRPOConfig(**tiny.settings(tmp_path, **settings)),
        Dataset.from_list([{"prompt": [{"role": "user", "content": "Go."}]}]),
        processing_class=tokenizer,
        environment_factory=Rooms,
        methods=["count_bonus"],
        answer_extractor=len,
    ).train()
    by_step = read_rollouts(tmp_path).groupby("step")
    first, second = by_step["prompt"].first()
    assert ("Go. Room 0." in first, "Go. Room 1." in second) == (True, True)
    assert by_step["prompt_key"].first().nunique() == 2
    assert replay(tmp_path, {"own": "own"}).summary["max_change"]["own"] < 1e-5


def test_replay_and_diagnose_take_the_same_reward_for_correctness(tmp_path):
    rows = [
        {"step": 0, "prompt": "q", "completion": str(i), "my_accuracy": float(i == 0), "format": 0.01 * (i > 0)}
        for i in range(4)
    ]
    (tmp_path / "completions").mkdir()
    Dataset.from_list(rows).add_column("advantage", [0.0] * 4).to_parquet(
        tmp_path / "completions/completions_00000.parquet"
    )
    assert diagnose(tmp_path).correctness.reward == "my_accuracy"
    advantages = replay(tmp_path, {"reinforce": "weighted_reinforce"}).rollouts["advantage/reinforce"]
    assert list(advantages > 0) == [True, False, False, False]


@pytest.mark.parametrize("has_rollouts", [True, False])
def test_a_logs_rows_and_trls_metrics_are_read_without_torch(tmp_path, has_rollouts):
    history = [{"step": step, "reward": step / 20, "reward_std": 0.5} for step in range(1, 21)]
    (tmp_path / "trainer_state.json").write_text(json.dumps({"log_history": history}))
    program = "import sys; from trl_shaping.analysis import curves, diagnose, read_rollouts; run = sys.argv[1]\n"
    if has_rollouts:
        write_log(tmp_path, 2, [1.0, 0, 0, 0])
        program += "assert len(read_rollouts(run)) == 8\n"
    program += "curves(run); diagnose(run); print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", program, tmp_path], text=True).strip() == "False"
