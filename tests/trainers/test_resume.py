"""A run that is stopped and resumed, against one that was never stopped."""

import json
import os
import shutil
import signal
import subprocess
import sys

import pytest
import torch
from peft import LoraConfig
from safetensors.torch import load_file
from transformers import TrainerCallback, set_seed

from tests import tiny
from tests.cli.test_cli import history
from tests.processes import ROOT, error_of
from trl_shaping import EARSConfig, EARSTrainer, ShapedGRPOConfig, ShapedGRPOTrainer
from trl_shaping.analysis import read_rollouts, replay
from trl_shaping.cli import main
from trl_shaping.methods import VANE
from trl_shaping.runs.checkpoints import checkpoint_to_resume

SAVING = {"save_strategy": "steps", "save_steps": 1}


def logs(history):
    return [{key: value for key, value in log.items() if key != "step_time"} for log in history if "loss" in log]


@pytest.fixture
def build(model, tmp_path):
    def build(lora=False, data=None, **settings):
        set_seed(0)
        return EARSTrainer(
            model,
            tiny.token_reward,
            EARSConfig(**tiny.settings(tmp_path, **SAVING | {"ears_decay": 1} | settings)),
            data or tiny.prompts(4),
            methods=[VANE(embedding_model="policy")],
            peft_config=LoraConfig(target_modules="all-linear") if lora else None,
            answer_extractor=tiny.parity_answer,
        )

    return build


@pytest.mark.parametrize(
    ("step", "settings"),
    [
        pytest.param(2, {}, id="at the end of an epoch"),
        pytest.param(3, {"lora": True, "beta": 0.04}, id="in the second epoch"),
        pytest.param(3, {"beta": 0.5, "sync_ref_model": True, "ref_model_sync_steps": 2}, id="with a synced reference"),
        pytest.param(3, {"logging_steps": 5}, id="between logs"),
        pytest.param(2, {"num_iterations": 2, "gradient_accumulation_steps": 2}, id="with reused rollouts"),
        pytest.param(3, {"data": tiny.prompts().to_iterable_dataset()}, id="in a stream"),
        pytest.param(3, {"data": tiny.prompts(4).to_iterable_dataset()}, id="in a stream's second pass"),
        pytest.param(4, {"data": tiny.prompts(4).to_iterable_dataset()}, id="at the end of a stream's second pass"),
        pytest.param(5, {"lr_scheduler_type": "constant"}, id="at the last step"),
        pytest.param(5, {"data": tiny.prompts().to_iterable_dataset()}, id="at the last step of a stream"),
    ],
)
def test_the_weights_and_logs_are_those_of_an_uninterrupted_run(build, tmp_path, step, settings):
    (whole := build(max_steps=5, **settings)).train()
    (resumed := build(max_steps=5, **settings)).train(tmp_path / f"checkpoint-{step}")
    torch.testing.assert_close(resumed.model.state_dict(), whole.model.state_dict(), atol=0, rtol=0)
    assert logs(resumed.state.log_history) == logs(whole.state.log_history)


def cut_short(file):
    file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])


class TestHalfWritten:
    @pytest.fixture(scope="class")
    def saved(self, model, tmp_path_factory):
        args = EARSConfig(**tiny.settings(tmp_path_factory.mktemp("saved"), max_steps=2, **SAVING))
        EARSTrainer(model, tiny.token_reward, args, tiny.prompts()).train()
        return args.output_dir

    @pytest.fixture(autouse=True)
    def _copy(self, saved, tmp_path):
        shutil.copytree(saved, tmp_path, dirs_exist_ok=True)

    @pytest.mark.parametrize("spoil", [os.remove, cut_short])
    @pytest.mark.parametrize(
        "name", ["trainer_state.json", "model.safetensors", "optimizer.pt", "scheduler.pt", "rng_state.pth"]
    )
    def test_it_is_passed_over_or_refused_by_name(self, build, tmp_path, caplog, spoil, name):
        spoil(tmp_path / "checkpoint-2" / name)
        trainer = build()
        assert checkpoint_to_resume(True, tmp_path) == tmp_path / "checkpoint-1"
        assert "checkpoint-2': it is half-written" in caplog.text
        with pytest.raises(ValueError, match="checkpoint-2': it is half-written"):
            trainer.train(str(tmp_path / "checkpoint-2"))

    def test_a_kill_while_a_checkpoint_is_written_again_leaves_no_mixture(self, build, tmp_path):
        trainer = build()
        trainer._save_optimizer_and_scheduler = lambda folder: sys.exit()
        with pytest.raises(SystemExit):
            trainer.train(tmp_path / "checkpoint-1")
        assert checkpoint_to_resume(True, tmp_path) == tmp_path / "checkpoint-1"

    def test_a_checkpoint_without_our_own_file_resumes(self, build, tmp_path):
        (tmp_path / "checkpoint-2/unlogged_metrics.json").unlink()
        (trainer := build()).train(True)
        assert [log["step"] for log in logs(trainer.state.log_history)] == [1, 2, 3]
        assert "vane/novelty" not in trainer.state.log_history[1]

    def test_a_reference_model_that_is_not_saved_is_warned_of(self, build):
        with pytest.warns(UserWarning, match="has no reference model"):
            build(beta=0.1, sync_ref_model=True).train(True)


def killing_reward(completion_ids, trainer_state, **kwargs):
    """Has the process killed in the middle of its save at step 6, if it is the one that is meant to die."""
    if os.environ.get("DIE") and trainer_state.global_step == 5:
        torch.optim.AdamW.state_dict = lambda self: os.kill(os.getpid(), signal.SIGKILL)
    return tiny.token_reward(completion_ids)


class TestCommandLine:
    @pytest.mark.slow
    def test_after_a_sigkill_the_same_command_ends_as_an_uninterrupted_run(self, config, embedder, tmp_path, caplog):
        flags = config(
            **SAVING | {"save_steps": 2, "save_total_limit": 1, "max_steps": 7, "per_device_train_batch_size": 24},
            method=["vane", "ears"],
            ears_decay=1,
            vane_embedding_model=embedder,
            reward_funcs=["tests.trainers.test_resume.killing_reward"],
            resume_from_checkpoint=True,
        )
        main(["train", *flags, "--output_dir", str(tmp_path / "whole")])
        command = [sys.executable, "-m", "trl_shaping", "train", *flags]
        killed = subprocess.run(command, cwd=ROOT, env=os.environ | {"DIE": "1"}, capture_output=True)
        assert killed.returncode == -signal.SIGKILL
        main(["train", *flags])
        assert "checkpoint-6': it is half-written" in caplog.text
        weights = [load_file(tmp_path / name / "model.safetensors") for name in ("out", "whole")]
        torch.testing.assert_close(*weights, atol=0, rtol=0)
        whole = json.loads((tmp_path / "whole/trainer_state.json").read_text())["log_history"]
        assert logs(history(tmp_path)) == logs(whole)
        assert read_rollouts(tmp_path / "out").equals(read_rollouts(tmp_path / "whole"))

    def test_an_overwritten_runs_checkpoints_are_never_resumed(self, config, tmp_path, caplog):
        main(["train", *config(**SAVING, max_steps=3)])
        main(["train", *config(**SAVING, max_steps=1, method="ears", overwrite_output_dir=True)])
        main(["train", *config(**SAVING, max_steps=2, method="ears", resume_from_checkpoint=True)])
        assert "checkpoint-3': it belongs to a run that was overwritten" in caplog.text
        assert ["ears/alpha" in log for log in logs(history(tmp_path))] == [True, True]
        assert (tmp_path / "out/checkpoint-3/model.safetensors").exists()

    @pytest.mark.parametrize("choice", ["true", "elsewhere/checkpoint-1"])
    def test_resuming_is_no_way_to_overwrite_another_run(self, config, capsys, choice):
        main(["train", *config(max_steps=1)])
        assert "already holds a run" in error_of(["train", *config(), "--resume_from_checkpoint", choice], capsys)

    def test_a_run_killed_in_its_first_save_starts_again(self, config, tmp_path, capsys):
        (tmp_path / "out/checkpoint-1").mkdir(parents=True)
        main(["train", *config(**SAVING, resume_from_checkpoint=True)])
        assert "starts at step 0" in capsys.readouterr().out
        assert (tmp_path / "out/checkpoint-1/trainer_state.json").exists()

    def test_a_spoilt_checkpoint_is_not_trained_over(self, config, tmp_path, capsys):
        main(["train", *config(**SAVING, max_steps=1)])
        cut_short(tmp_path / "out/checkpoint-1/optimizer.pt")
        assert "no whole checkpoint" in error_of(["train", *config(resume_from_checkpoint=True)], capsys)


class CtrlC(TrainerCallback):
    """Interrupts once, after the first micro-batch of the third step."""

    substeps = 0

    def on_substep_end(self, *args, **kwargs):
        self.substeps += 1
        if self.substeps == 3:
            raise KeyboardInterrupt


class TestTrainingAgainAfterCtrlC:
    @pytest.fixture
    def counting(self, model, tmp_path):
        settings = SAVING | {"max_steps": 4, "gradient_accumulation_steps": 2, "log_rollouts": True}
        methods = {"methods": ["count_bonus"], "answer_extractor": tiny.parity_answer}
        args = ShapedGRPOConfig(**tiny.settings(tmp_path, **settings))
        return lambda **more: ShapedGRPOTrainer(model, tiny.token_reward, args, tiny.prompts(), **methods, **more)

    def interrupted(self, counting):
        trainer = counting(callbacks=[CtrlC()])
        with pytest.raises(KeyboardInterrupt):
            trainer.train()
        return trainer

    def test_a_resumed_run_ends_as_an_uninterrupted_one(self, counting):
        resumed = self.interrupted(counting)
        resumed.train(resume_from_checkpoint=True)
        whole = counting()
        whole.train()
        torch.testing.assert_close(resumed.model.state_dict(), whole.model.state_dict())
        assert resumed.methods[0].counts == whole.methods[0].counts

    def test_a_new_run_starts_with_no_old_batch_and_no_old_state(self, counting, tmp_path):
        self.interrupted(counting).train()
        assert list(read_rollouts(tmp_path)["step"].unique()) == [0, 1, 2, 3]
        assert replay(tmp_path, {"own": "own"}).summary["max_change"]["own"] < 1e-5
