"""What commit 6e3c6ec stored opens whole. That commit wrote the folder `6e3c6ec/stored`, with jobs_6e3c6ec.py."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from trl_shaping import ShapedGRPOConfig
from trl_shaping.analysis import diagnose, read_rollouts, read_scorecard, replay, write_report
from trl_shaping.experiments import scorecard
from trl_shaping.experiments.suite import scoring

from . import jobs_6e3c6ec as jobs


@pytest.fixture(autouse=True)
def _in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parent / "6e3c6ec/stored", tmp_path / "stored"))
    shutil.copytree(jobs.MODEL, "model")


def test_pickled_arguments_load():
    args = torch.load("scripted/checkpoint-1/training_args.bin", weights_only=False)
    assert (type(args), args.dynamic_sampling, args.to_dict()["max_steps"]) == (ShapedGRPOConfig, True, 2)


@pytest.mark.filterwarnings("error:The checkpoint has no")
@pytest.mark.parametrize("resumes", [True, False])
def test_training_ends_with_the_weights_the_state_and_the_log_of_the_release(resumes):
    expected, trainer = read_rollouts("scripted"), jobs.scripted_trainer()
    trainer.train(resume_from_checkpoint=resumes)
    weights = load_file("scripted_weights.safetensors")
    torch.testing.assert_close(trainer.model.state_dict(), weights, atol=1e-6, rtol=0)
    assert (weights["lm_head.weight"] - load_file("model/model.safetensors")["lm_head.weight"]).abs().max() > 1e-4
    assert list(read_rollouts("scripted")["advantage"]) == pytest.approx(list(expected["advantage"]), abs=1e-5)
    state, released = (
        json.loads(Path(file).read_text())
        for file in ("scripted/checkpoint-2/shaping_state.json", "scripted_state.json")
    )
    assert (state["methods"], state["batches_drawn"]) == (released["methods"], released["batches_drawn"])


def test_the_rollout_log_replays_and_is_diagnosed_and_reported():
    assert replay("scripted", {"own": "own", "named": "count_bonus"}).summary["max_change"].max() < 1e-5
    assert diagnose("scripted").correctness.reward == "vowel_reward"
    assert "qx1?" in write_report(["scripted"], "report.html").read_text(encoding="utf-8")


def test_a_scorecard_keeps_its_scores(monkeypatch):
    monkeypatch.setattr(scoring, "ready_start", lambda *args: pytest.fail("a stored score was lost"))
    stored = read_scorecard("scorecard/scores.csv").scores
    assert list(stored["method"]) == ["start", "grpo", "explore"]
    assert scorecard(**jobs.SCORECARD).scores.equals(stored)
