"""Mixed data: each source has its rewards, its methods and its curves."""

import json
from collections import Counter

import pytest
import torch
from datasets import Dataset

from tests import tiny
from tests.files import write_jsonl
from tests.mock_teacher import MockTeacher, completion
from tests.processes import ROOT
from trl_shaping import ShapedGRPOConfig, ShapedGRPOTrainer
from trl_shaping._utils.yaml_text import read_config
from trl_shaping.analysis import curves, diagnose, read_rollouts, replay, write_report
from trl_shaping.experiments import train
from trl_shaping.experiments.training import build_trainer
from trl_shaping.methods import ShapingMethod
from trl_shaping.rewards import math_correctness_reward, set_correctness_reward

TEXTS = [r"\boxed{2} <answer>A</answer>", r"<answer>A</answer> \boxed{2}", r"so \boxed{3}", "<answer>B</answer>"]
GOLDS = {"maths": "2", "choices": "A", "open": None}
DATA = Dataset.from_list(
    [{"prompt": f"q{i}? {kind}", "answer": gold, "kind": kind} for i in range(2) for kind, gold in GOLDS.items()]
)


def style(completions, **kwargs):
    return [len(text) / 100 for text in completions]


REWARDS = [
    {"name": math_correctness_reward, "sources": ["maths"]},
    {"name": set_correctness_reward, "sources": ["choices"]},
    {"name": style, "sources": ["open"]},
]


@pytest.fixture
def mixed(build, tmp_path):
    def mixed(methods=(), rewards=REWARDS, data=DATA, **changes):
        settings = {"max_steps": 1, "per_device_train_batch_size": 4 * len(data), "shuffle_dataset": False}
        settings |= {"source_column": "kind", "log_rollouts": True} | changes
        playing = {"train_dataset": data, "rollout_func": tiny.scripted(TEXTS), "methods": methods}
        mixed.trainer = build(ShapedGRPOTrainer, ShapedGRPOConfig, rewards, settings, **playing)
        mixed.trainer.train()
        return read_rollouts(tmp_path)

    return mixed


def test_each_source_has_the_advantages_of_its_methods_alone_and_replay_agrees(mixed, tmp_path):
    methods = {"maths": ["length_penalty", "ears", "explore"], "choices": ["maxrl", "count_bonus"], "open": []}
    log = mixed([{"name": name, "sources": [source]} for source, names in methods.items() for name in names])
    assert replay(tmp_path, {"own": "own"}).summary["max_change"]["own"] < 1e-6
    for (source, names), entry in zip(methods.items(), REWARDS, strict=True):
        alone = mixed(names, [entry["name"]], DATA.filter(lambda row, kind=source: row["kind"] == kind))
        assert list(log[log["source"] == source]["advantage"]) == pytest.approx(list(alone["advantage"]), abs=1e-5)
        assert (alone["advantage"] - alone["plain_advantage"]).abs().max() > 0.01 or not names


def test_each_source_has_its_metrics_curves_and_diagnosis(mixed, tmp_path):
    log = mixed()
    assert log.groupby("source")["rewards/style"].count().to_dict() == {"choices": 0, "maths": 0, "open": 8}
    metrics, means = mixed.trainer.state.log_history[0], log.groupby("source").mean(numeric_only=True)
    for source in ("maths", "choices"):
        for name, column in {"reward": "reward", "accuracy": "correct", "length": "length"}.items():
            assert metrics[f"sources/{source}/{name}"] == pytest.approx(means[column][source])
            assert curves(tmp_path, source)[name][0] == pytest.approx(means[column][source])
    assert ("accuracy" in curves(tmp_path, "open"), metrics.get("sources/open/accuracy")) == (False, None)
    assert list(diagnose(tmp_path).sources) == ["choices", "maths", "open"]
    assert "math_correctness_reward or set_correctness_reward" in diagnose(tmp_path).summary
    assert "maths: Accuracy" in write_report(tmp_path, tmp_path / "report.html").read_text(encoding="utf-8")
    with pytest.raises(ValueError, match="Did you mean 'maths'"):
        replay(tmp_path, {"x": {"name": "maxrl", "sources": ["math"]}})


def test_a_per_token_method_leaves_the_other_sources(mixed):
    class Constant(ShapingMethod):
        def token_advantages(self, tokens):
            self.rows = len(tokens.mask)
            return torch.full_like(tokens.advantages, 7.0)

    mixed([{"name": (method := Constant()), "sources": ["open"]}])
    assert method.rows == 8


def judging(source):
    def reward(kind, completions, **kwargs):
        return [
            float("2" in text) if source in (name, "all") else None
            for name, text in zip(kind, completions, strict=True)
        ]

    reward.__name__, reward.reward_role = f"of_{source}", "correctness"
    return reward


def test_correctness_rewards_judge_together_unless_they_overlap(mixed, caplog):
    log = mixed(["explore"], [judging("maths"), judging("choices"), style])
    assert log.groupby("source")["correct"].count().to_dict() == {"choices": 8, "maths": 8, "open": 0}
    assert caplog.text.count("No correctness reward judges the source") == caplog.text.count("source 'open'") == 1
    both = [judging("maths"), judging("all")]
    with pytest.raises(ValueError, match="ambiguous"):
        mixed(["explore"], both)
    assert mixed(["explore"], both, reward_weights=[0, 1])["correct"].count() == 24
    assert mixed(["explore"], both, correctness_reward="[of_maths, of_all]")["correct"].count() == 24


@pytest.mark.parametrize(
    ("methods", "settings", "message"),
    [
        ([{"name": "maxrl", "sources": ["math"]}], {}, "Did you mean 'maths'"),
        ([], {"source_column": "kinds"}, "kinds"),
        ([], {"source_column": None}, "no source_column"),
        ([{"name": "maxrl", "sources": ["maths"]}, "ears"], {}, "each compute advantages"),
        ([{"name": "dapo", "sources": ["maths"]}], {}, "cannot have sources"),
        ([{"name": "unlikeliness", "sources": ["maths"]}], {"scale_rewards": "batch"}, "outside its sources"),
    ],
)
def test_a_mistake_is_refused_at_the_start(mixed, methods, settings, message):
    with pytest.raises(ValueError, match=message):
        mixed(methods, **settings)


@pytest.mark.parametrize("is_stream", [False, True])
def test_a_source_with_no_reward_stops_the_run_before_it_is_trained_on(build, model, is_stream):
    def trainer(methods):
        settings = {"source_column": "kind", "shuffle_dataset": False, "per_device_train_batch_size": 4}
        data = DATA.to_iterable_dataset() if is_stream else DATA
        return build(ShapedGRPOTrainer, ShapedGRPOConfig, REWARDS[:2], settings, train_dataset=data, methods=methods)

    with pytest.raises(ValueError, match="No reward is for the source 'open'"):
        (stopped := trainer([])).train()
    assert stopped.state.global_step == (2 if is_stream else 0)
    assert trainer([{"name": "distill", "teacher": model, "sources": ["open"]}]).train().global_step == 3


def test_a_config_mixes_its_data_by_the_weights(config_file, tmp_path):
    write_jsonl(tmp_path / "open.jsonl", [{"question": f"q{i}?"} for i in range(300)])
    datasets = [{"name": "sums", "weight": 3}, str(tmp_path / "open.jsonl")]
    rewards = [{"name": "math_correctness_reward", "sources": ["sums"]}]
    trainer = build_trainer(config_file(dataset_name=None, datasets=datasets, reward_funcs=rewards))
    shares = Counter(trainer.train_dataset["source"][:400])
    assert (shares["sums"] / 400, len(shares)) == (pytest.approx(0.75, abs=0.07), 2)


def test_the_recipe_trains_with_its_judge(model, tmp_path):
    recipe = read_config(ROOT / "configs/smollm2/mixed.yaml")
    for entry, gold in zip(recipe["datasets"], GOLDS.values(), strict=True):
        entry["name"] = str(tmp_path / f"{entry['source']}.jsonl")
        write_jsonl(
            tmp_path / entry["name"], [{"prompt": f"q{i}?"} | ({"answer": gold} if gold else {}) for i in range(8)]
        )
    with MockTeacher() as server:
        server.script = lambda *_: completion('{"scores": {"1": 1, "2": 0.5, "3": 0, "4": 0}}')
        recipe["reward_funcs"][2]["base_url"] = server.url
        train(recipe, model_name_or_path=model, **tiny.settings(tmp_path / "out"))
        server.shutdown()
    judged = read_rollouts(tmp_path / "out").query("source == 'open'")
    assert len(judged) == 4 * len(server.calls) > 0
    assert judged["rewards/judge_reward"].max() == 1


def test_a_column_whose_type_differs_between_files_keeps_each_rows_value(config_file, tmp_path):
    values = {"first": 1, "second": "025", "third": {"page": [2]}}
    for name, value in values.items():
        write_jsonl(tmp_path / f"{name}.jsonl", [{"question": f"{name} {i}", "id": value} for i in range(20)])
    datasets = [str(tmp_path / f"{name}.jsonl") for name in values]
    settings = {"reward_funcs": ["tests.tiny.token_reward"], "eval_strategy": "steps", "max_steps": 1}
    trainer = train(config_file(dataset_name=None, datasets=datasets, **settings))
    for rows in (trainer.train_dataset, trainer.eval_dataset):
        assert {row["source"]: row["id"] for row in rows} == values


def test_a_method_with_sources_is_stored_and_replayed_with_its_settings(mixed, tmp_path):
    mixed([{"name": "ears", "alpha": 3, "decay": 0, "sources": ["maths"]}])
    (stored,) = json.loads((tmp_path / "run.json").read_text())["methods"]
    assert (stored["name"], stored["alpha"], stored["sources"]) == ("ears", 3, ["maths"])
    changes = replay(tmp_path, {"own": "own", "default": {"name": "ears", "sources": ["maths"]}}).summary["max_change"]
    assert changes["own"] < 1e-5 < changes["default"]
