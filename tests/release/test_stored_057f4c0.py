"""What commit 057f4c0 stored opens whole. That commit wrote the folder `057f4c0/stored`, with jobs_057f4c0.py."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from trl_shaping import EARSConfig, ProcessRewardConfig
from trl_shaping.analysis import read_rollouts, replay, write_report
from trl_shaping.cli import main
from trl_shaping.reward_model.targets import read_targets
from trl_shaping.sampling import engines

from . import jobs_057f4c0 as jobs

RUN = Path("sweep/ears/seed-1")


@pytest.fixture(autouse=True)
def _in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parent / "057f4c0/stored", tmp_path / "stored"))


@pytest.fixture
def _no_sampling(monkeypatch):
    monkeypatch.setattr(engines.TransformersEngine, "generate", lambda *args: pytest.fail("a saved sample was lost"))


def read_json(path):
    return json.loads(Path(path).read_text())


@pytest.mark.parametrize(
    ("folder", "config", "key", "value"),
    [
        ("scripted/checkpoint-1", EARSConfig, "ears_decay", 0),
        (RUN / "checkpoint-1", EARSConfig, "vane_balance", 0.5),
        ("reward-model", ProcessRewardConfig, "disable_dropout", True),
    ],
)
def test_pickled_arguments_load(folder, config, key, value):
    args = torch.load(f"{folder}/training_args.bin", weights_only=False)
    assert (isinstance(args, config), vars(args)[key], args.to_dict()["max_steps"]) == (True, value, 2)


@pytest.mark.parametrize("resumes", [True, False])
def test_training_ends_with_the_weights_and_the_log_of_the_release(resumes):
    expected, trainer = read_rollouts("scripted"), jobs.scripted_trainer()
    trainer.train(resume_from_checkpoint=resumes)
    weights = load_file("scripted_weights.safetensors")
    torch.testing.assert_close(trainer.model.state_dict(), weights, atol=1e-6, rtol=0)
    assert (weights["lm_head.weight"] - load_file("model/model.safetensors")["lm_head.weight"]).abs().max() > 1e-4
    assert list(read_rollouts("scripted")["advantage"]) == pytest.approx(list(expected["advantage"]), abs=1e-3)
    assert trainer.state.log_history[0]["ears/uncertainty"] == pytest.approx(expected["uncertainty"].mean())
    assert len(read_json("scripted/run.json")["earlier_starts"]) == resumes


def test_a_sweep_knows_its_finished_jobs_and_resumes_a_killed_one(capsys):
    main(["sweep", "--config", "sweep.json", "--dry_run"])
    assert "3 job(s), of which 3 are finished" in capsys.readouterr().out
    before = read_rollouts(RUN).query("step == 0")
    main(["train", "--config", str(RUN / "sweep_job.yaml"), "--resume_from_checkpoint", "true"])
    assert read_json(RUN / "run.json")["resumed_from"] == str(RUN / "checkpoint-1")
    assert read_rollouts(RUN).query("step == 0")[before.columns].equals(before)


def test_rollout_logs_replay_and_make_a_report():
    for run, named in {"scripted": ["vane", {"name": "ears", "decay": 0}], RUN: "ears"}.items():
        assert replay(run, {"own": "own", "named": named}).summary["max_change"].max() < 1e-5
    assert "q1" in write_report(["scripted", RUN], "report.html").read_text(encoding="utf-8")


@pytest.mark.usefixtures("_no_sampling")
def test_an_evaluation_keeps_its_samples_and_is_compared(capsys):
    before = read_json(RUN / "eval/results.json")
    main(["compare", "sweep.json"])
    assert "| ears    | 1     | 0.0" in capsys.readouterr().out
    main(["eval", "--config", str(RUN / "eval/sweep_job.yaml")])
    assert read_json(RUN / "eval/results.json")["tasks"]["task"]["samples"] == before["tasks"]["task"]["samples"] == 8


@pytest.mark.usefixtures("_no_sampling")
def test_traces_keep_their_replies(embedder):
    before, report = read_targets(Path("traces/targets.parquet")), read_json("traces/report.json")
    main([*jobs.TRACES, "--embedding_model", embedder])
    assert read_targets(Path("traces/targets.parquet"))["reasoning"][:] == before["reasoning"][:] != []
    assert read_json("traces/report.json") == report


def test_a_reward_model_gives_the_same_scores():
    torch.testing.assert_close(jobs.head_scores(), torch.tensor(read_json("head_scores.json")), atol=1e-7, rtol=1e-4)
