"""The jobs as Python functions."""

import json
import os
import pickle
import sys
import threading
from dataclasses import dataclass

import pytest
import torch
from transformers import TrainerCallback
from transformers.integrations import INTEGRATION_TO_CALLBACK

from tests import tiny
from tests.files import write_jsonl
from tests.processes import ROOT, run
from trl_shaping import ShapedGRPOTrainer
from trl_shaping.analysis import read_rollouts
from trl_shaping.evaluation import compare, evaluate
from trl_shaping.experiments import sft, sweep, train, train_reward_model, warm_start
from trl_shaping.methods import EARS, ShapingMethod
from trl_shaping.reward_model import collect_traces

SECRET = "hf_s3cr3tvalue"


@pytest.fixture
def task(tmp_path):
    return write_jsonl(
        tmp_path / "task.jsonl", [{"prompt": f"q{i}", "answer": "A, B", "reasoning": "so" * i + "!"} for i in range(8)]
    )


@pytest.fixture
def base(model, task):
    settings = tiny.settings("unused", max_steps=1) | {"model_name_or_path": model, "dataset_name": task}
    return settings | {"reward_funcs": tiny.token_reward}


def test_a_file_a_mapping_and_keywords_train_the_same_model_and_a_keyword_wins(base, config_file, task, tmp_path):
    given = {"method": EARS(alpha=1), "dataset_name": task, "reward_funcs": [{"name": tiny.token_reward, "weight": 2}]}
    trainers = [
        train(config_file(method="grpo"), **given, max_steps=1),
        train(base | given | {"output_dir": tmp_path / "mapping"}),
        train(**base | given | {"output_dir": tmp_path / "keywords"}),
    ]
    for trainer in trainers:
        assert (type(trainer), trainer.methods, trainer.state.global_step) == (ShapedGRPOTrainer, (EARS(alpha=1),), 1)
        torch.testing.assert_close(trainer.model.state_dict(), trainers[0].model.state_dict())
    record = json.loads((tmp_path / "keywords/run.json").read_text())
    assert record["config"]["reward_funcs"] == [{"name": {"name": "tests.tiny.token_reward"}, "weight": 2}]


@pytest.mark.parametrize("job", [train, sft, train_reward_model, warm_start, evaluate, collect_traces, sweep, compare])
@pytest.mark.parametrize("keys", [{}, {"no_such_key": 1}, {"output_dir": "x", "seed": "one"}])
def test_a_mistake_raises_an_error_and_never_exits(job, keys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match=r"not set|has no|Unknown|must be a whole number"):
        job(**keys)


SCRIPT = """
import json, sys
from dataclasses import dataclass
from trl_shaping.evaluation import compare
from trl_shaping.experiments import sweep
from trl_shaping.methods import ShapingMethod

print("started", file=open("starts", "a"))
SCALE = 0.25

@dataclass
class Brevity(ShapingMethod):
    strength: float = 0.1
    needs = ("lengths",)

    def shape_rewards(self, groups):
        return groups.rewards - self.strength * groups.lengths * SCALE

config = json.loads(sys.argv[1])
config["train"]["reward_funcs"] = lambda completions, **_: [1.0] * len(completions)
jobs = sweep(config, grid={"method": ["grpo", Brevity(2)]}, output_dir="out")
print(list(jobs["state"]), list(jobs["reason"]))
print(list(compare(jobs).dropna(subset="difference")["setting"].unique()))
"""


@pytest.mark.slow
def test_a_script_with_no_main_guard_runs_once_and_sweeps_its_own_method(base, task, tmp_path):
    config = {"train": base, "eval": {"tasks": [task], "max_new_tokens": 2}}
    command = [sys.executable, "script.py", json.dumps(config, default=str)]
    (tmp_path / "script.py").write_text(SCRIPT)
    output = run(*command, cwd=tmp_path, env={"PYTHONPATH": str(ROOT)})
    assert str(["finished"] * 4) in output
    assert "['method=Brevity_strength=2']" in output
    assert (tmp_path / "starts").read_text() == "started\n"
    rows = read_rollouts(tmp_path / "out/method=Brevity_strength=2/seed-42")
    assert list(rows["shaped_reward"]) == list(1 - rows["length"] / 2)

    (tmp_path / "script.py").write_text(SCRIPT.replace("rewards - self", "rewards + self"))
    output = run(*command, cwd=tmp_path, env={"PYTHONPATH": str(ROOT)})
    assert "['finished', 'finished', 'failed', 'finished']" in output
    assert "made with another method" in output


def test_an_object_that_cannot_reach_a_job_is_refused_before_any_runs(base, tmp_path):
    method = EARS()
    method.lock = threading.Lock()
    with pytest.raises(ValueError, match="Define it in a module"):
        sweep(train=base, grid={"method": ["grpo", method]}, output_dir=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def judge(completion_ids, api_key, **kwargs):
    print("asking with", api_key)
    assert api_key == os.environ["JUDGE_PW"] == SECRET
    return tiny.token_reward(completion_ids)


@dataclass
class Remote(ShapingMethod):
    api_key: str

    def shape_rewards(self, groups):
        assert self.api_key == SECRET
        return groups.rewards


@pytest.mark.slow
def test_jobs_get_their_secrets_and_no_file_holds_one(base, model, task, tmp_path):
    secrets = {"hub_token": SECRET, "model_init_kwargs": {"token": SECRET}, "env": {"JUDGE_PW": SECRET}}
    saving = secrets | {"save_strategy": "steps", "save_steps": 1, "model_name_or_path": model, "max_steps": 1}
    targets = write_jsonl(tmp_path / "targets.jsonl", tiny.targets().to_list())
    config = {
        "output_dir": tmp_path / "out",
        "train": base | saving | {"reward_funcs": [{"name": f"{__name__}.judge", "api_key": SECRET}]},
        "eval": {"tasks": [task], "max_new_tokens": 2, "env": secrets["env"]},
        "steps": {
            "sft": saving | {"command": "sft", "output_dir": tmp_path / "out/sft", "dataset_name": task},
            "rm": saving | {"command": "reward-model", "output_dir": tmp_path / "out/rm", "dataset_name": targets},
        },
        "grid": {"method": Remote(SECRET)},
    }
    assert list(sweep(config, set={"needs": ["sft", "rm"]})["state"]) == ["finished"] * 4
    files = [file for file in (tmp_path / "out").rglob("*") if file.is_file()]
    assert [file for file in files if SECRET.encode() in bytes(file) + file.read_bytes()] == []
    pickles = [torch.load(file, weights_only=False) for file in files if file.name == "training_args.bin"]
    assert [args.hub_token for args in pickles] == [None] * 6
    config["train"]["hub_token"] = config["train"]["reward_funcs"][0]["api_key"] = "renewed"
    assert set(sweep(config, dry_run=True)["state"]) == {"finished"}
    with pytest.raises(ValueError, match="was hidden when the config was stored"):
        sft(tmp_path / "out/sft/sweep_job.yaml")


def ends_with(completions, end_token, **kwargs):
    return [float(text.endswith(end_token)) for text in completions]


@pytest.mark.slow
def test_a_sweep_notices_a_changed_setting_that_is_named_like_a_secret(base, tmp_path):
    def config(token):
        reward = {"name": ends_with, "end_token": token}
        return {"output_dir": tmp_path / "out", "train": base | {"reward_funcs": [reward]}, "grid": {"method": "grpo"}}

    assert list(sweep(config("w3"))["state"]) == list(sweep(config("w3"), dry_run=True)["state"]) == ["finished"]
    assert "another reward_funcs" in sweep(config("w4"), dry_run=True).to_string()


def test_a_tracker_gets_no_secret_and_the_trainer_keeps_it(base, tmp_path, monkeypatch):
    class Tracker(TrainerCallback):
        def on_train_begin(self, args, *_, **__):
            (tmp_path / "tracked").write_text(args.to_json_string())

    monkeypatch.setitem(INTEGRATION_TO_CALLBACK, "tensorboard", Tracker)
    url = f"http://me:{SECRET}@127.0.0.1"
    trainer = train(base, output_dir=tmp_path / "out", report_to="tensorboard", vllm_server_base_url=url)
    assert "http://[hidden]@127.0.0.1" in (tmp_path / "tracked").read_text()
    assert pickle.loads(pickle.dumps(trainer.args)).vllm_server_base_url == url


def test_a_trainer_with_trls_own_config_pickles_no_token(build, tmp_path):
    trainer = build(ShapedGRPOTrainer, settings={"hub_token": SECRET})
    trainer.save_model()
    assert (trainer.args.hub_token, SECRET.encode() in (tmp_path / "training_args.bin").read_bytes()) == (SECRET, False)


def test_traces_return_the_targets(embedder, task, tmp_path):
    sources = {"weak_traces": {"file": task}, "teachers": {"file": task, "name": "t"}}
    targets = collect_traces(dataset_name=task, output_dir=tmp_path / "out", embedding_model=embedder, **sources)
    assert targets["scores"][:] == [[pytest.approx(1)]] * 8
