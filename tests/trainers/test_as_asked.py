"""A run does what its user asked for, or says so."""

import json
import os
import random
import signal
import sys
import warnings
from collections import Counter
from pathlib import Path

import pytest
import torch
from datasets import Dataset
from transformers import TrainerCallback

from tests import method_worker, tiny
from tests.processes import on_ranks
from trl_shaping import ShapedGRPOConfig, ShapedGRPOTrainer
from trl_shaping.analysis import read_rollouts, replay
from trl_shaping.methods import VANE, ShapingMethod
from trl_shaping.methods.grpo import DAPO, GRPO, EntropyReg
from trl_shaping.rewards import VANEReward


class Judge(ShapingMethod):
    """Each of its verdicts differs between the ranks."""

    needs = ("answers",)
    total = 0.0

    def noise(self, shape, *seed):
        generator = torch.Generator().manual_seed(random.Random(str([os.environ["RANK"], *seed])).getrandbits(32))
        return torch.rand(shape, generator=generator)

    def groups_to_shape(self, rewards):
        return self.noise(len(rewards), rewards) < 0.5

    def live_groups(self, groups, live):
        return self.noise(len(live), groups.step, groups.rewards) < 0.7

    def shape_rewards(self, groups):
        return groups.rewards + self.noise(groups.rewards.shape, groups.step, "rewards")

    def rollouts_to_keep(self, groups):
        return self.noise(groups.rewards.shape, groups.step, "kept") < 0.8

    def shape_advantages(self, groups, advantages):
        self.total += self.noise((), groups.step).item()
        groups.record("bonus", self.noise(advantages.shape, groups.step, "bonus"))
        return advantages + self.total * groups.columns["bonus"]

    def state_dict(self):
        return {"total": self.total}

    def load_state_dict(self, state):
        self.total = state["total"]


class Kill(TrainerCallback):
    def on_step_end(self, args, state, control, **kwargs):
        if state.global_step == 3:
            os.kill(os.getpid(), signal.SIGKILL)


def judged_run(model, folder, is_killed=False, resumes=None):
    settings = {"dynamic_sampling": True, "max_steps": 4, "save_strategy": "steps", "save_steps": 2}
    trainer = method_worker.build(model, folder, [judge := Judge()], **settings)
    at_loss, compute_loss = [], trainer.compute_loss

    def recording(policy, inputs, **kwargs):
        kept = inputs["advantages"][inputs["completion_mask"].any(1)]
        at_loss.extend([trainer.state.global_step, round(value, 4)] for value in kept.tolist())
        return compute_loss(policy, inputs, **kwargs)

    trainer.compute_loss = recording
    if is_killed:
        trainer.add_callback(Kill)
    trainer.train(resumes)
    result = {"at_loss": at_loss, "total": judge.total, "weights": trainer.model.lm_head.weight.tolist()}
    (folder / f"{trainer.args.process_index}.json").write_text(json.dumps(result))


@pytest.mark.slow
def test_two_ranks_train_on_the_first_ranks_verdicts_also_after_a_kill(model, tmp_path):
    with pytest.raises(AssertionError, match="SIGKILL"):
        on_ranks(2, "-m", __name__, model, tmp_path, "start")
    on_ranks(2, "-m", __name__, model, tmp_path, "resume")
    results = {}
    for name, first_step in (("whole", 0), ("killed", 2)):
        results[name] = ranks = [json.loads((tmp_path / name / f"{rank}.json").read_text()) for rank in range(2)]
        log = read_rollouts(tmp_path / name).query(f"step >= {first_step}")
        logged = [(step, round(value, 4)) for step, value in log[log["trained"]][["step", "advantage"]].values.tolist()]
        assert Counter(tuple(row) for rank in ranks for row in rank["at_loss"]) == Counter(logged)
        assert (log["round"].max() > 0, ranks[0]["total"]) == (True, ranks[1]["total"])
    assert results["killed"][1]["total"] == results["whole"][0]["total"]
    torch.testing.assert_close(*(torch.tensor(ranks[0]["weights"]) for ranks in results.values()))


@pytest.mark.parametrize("base", [GRPO, DAPO, EntropyReg])
def test_a_subclass_of_a_preset_has_its_hooks_run_and_keeps_its_settings(build, base):
    class Constant(base):
        def shape_advantages(self, groups, advantages):
            return torch.full_like(advantages, 7.0)

    settings = {"max_steps": 1, "entropy_coef": 0.01, "num_iterations": 2}
    (trainer := build(ShapedGRPOTrainer, settings=settings, methods=[Constant()])).train()
    assert set(trainer._logs["advantages"]) - {0} == {7}
    assert trainer.epsilon_high == (0.28 if base is DAPO else 0.2)


def test_any_method_may_adjust_trls_settings_and_the_users_config_stays(model, tmp_path):
    class Unscaled(ShapingMethod):
        def trl_settings(self, args):
            args.scale_rewards = "none"
            return args

    args = ShapedGRPOConfig(**tiny.settings(tmp_path))
    trainer = ShapedGRPOTrainer(model, tiny.token_reward, args, tiny.prompts(), methods=[Unscaled()])
    assert (trainer.scale_rewards, args.scale_rewards) == ("none", "group")


@pytest.mark.parametrize(
    ("methods", "scale_rewards", "warns"),
    [
        ([VANE(errors="reward", balance=1)], "group", True),
        ([VANE(errors="reward", balance=1)], "none", False),
        ([VANE(balance=1), "unlikeliness", "length_penalty", "explore"], "group", False),
    ],
)
def test_a_term_whose_size_the_scaling_cancels_is_warned_of(build, methods, scale_rewards, warns):
    with warnings.catch_warnings(record=True, action="always") as caught:
        build(ShapedGRPOTrainer, settings={"scale_rewards": scale_rewards}, methods=methods)
    assert any('Set scale_rewards="none"' in str(warning.message) for warning in caught) == warns


def test_so_is_that_of_a_vane_reward(build):
    with pytest.warns(UserWarning, match="scale_rewards"):
        build(ShapedGRPOTrainer, rewards=VANEReward(tiny.token_reward, errors="reward", balance=1))


def test_data_that_is_named_like_a_secret_is_logged_and_replayed(build, tmp_path):
    class ByRow(ShapingMethod):
        needs = ("prompts",)

        def shape_advantages(self, groups, advantages):
            return advantages + torch.tensor([[int(row["secret"]) + len(row["target_token"])] for row in groups.rows])

    data = Dataset.from_list([{"prompt": f"q{i}", "secret": str(i), "target_token": "w" * i} for i in range(4)])
    settings = {"max_steps": 1, "log_rollouts": True}
    build(ShapedGRPOTrainer, ShapedGRPOConfig, settings=settings, train_dataset=data, methods=[ByRow()]).train()
    assert replay(tmp_path, {"again": ByRow()}).summary["max_change"]["again"] < 1e-5


if __name__ == "__main__":
    model, folder = sys.argv[1], Path(sys.argv[2])
    if sys.argv[3] == "start":
        judged_run(model, folder / "whole")
    judged_run(model, folder / "killed", is_killed=sys.argv[3] == "start", resumes=sys.argv[3] == "resume")
