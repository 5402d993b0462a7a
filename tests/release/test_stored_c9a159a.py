"""What commit c9a159a stored opens whole. That commit wrote the folder `c9a159a/stored`, with jobs_c9a159a.py."""

import math
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from trl_shaping import ShapedGRPOConfig
from trl_shaping.analysis import diagnose, read_rollouts, replay, write_report
from trl_shaping.methods import EARS

from . import jobs_c9a159a as jobs


@pytest.fixture(autouse=True)
def _in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parent / "c9a159a/stored", tmp_path / "stored"))
    shutil.copytree(jobs.MODEL, "model")


def test_pickled_arguments_load():
    args = torch.load("agent/checkpoint-1/training_args.bin", weights_only=False)
    assert (type(args), args.source_column, args.to_dict()["max_steps"]) == (ShapedGRPOConfig, "source", 2)


@pytest.mark.parametrize("resumes", [True, False])
def test_training_ends_with_the_weights_and_the_log_of_the_release(resumes):
    expected, trainer = read_rollouts("agent"), jobs.agent_trainer()
    trainer.train(resume_from_checkpoint=resumes)
    weights = load_file("agent_weights.safetensors")
    torch.testing.assert_close(trainer.model.state_dict(), weights, atol=1e-6, rtol=0)
    assert (weights["lm_head.weight"] - load_file("model/model.safetensors")["lm_head.weight"]).abs().max() > 1e-4
    log = read_rollouts("agent")
    assert list(log["source"]) == list(expected["source"])
    assert list(log["transcript"].explode()) == list(expected["transcript"].explode())
    turn_advantages = list(expected["turn_advantages"].explode())
    assert list(log["turn_advantages"].explode()) == pytest.approx(turn_advantages, abs=1e-4)


def test_a_log_with_turns_and_sources_replays_and_is_diagnosed_and_reported():
    assert read_rollouts("agent")["transcript"].map(len).max() == 4
    named = [{"name": "gigpo", "weight": 2}, {"name": "ears", "sources": ["even"]}]
    summary = replay("agent", {"own": "own", "named": named}).summary
    assert list(summary.loc["own"]) == pytest.approx(list(summary.loc["named"]), abs=1e-5, nan_ok=True)
    assert summary["max_change"].max() < 1e-5
    assert list(diagnose("agent").sources) == ["even", "odd"]
    assert "a long question" in write_report(["agent"], "report.html").read_text(encoding="utf-8")


def test_a_log_of_ears_replays_with_no_limit_as_it_was_trained():
    summary = replay(
        "large", {"own": "own", "unlimited": EARS(decay=0, max_advantage=math.inf), "ears": "ears"}
    ).summary
    assert list(summary["max_advantage"]) == pytest.approx([1833.27, 1833.27, 10], abs=0.01)
    assert summary["max_change"]["unlimited"] < 1e-3
