"""The async trainer against a stand-in server. tests/vllm_engine runs its rollout loop against the real one."""

import contextlib
import json
import pickle
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
import trl
from safetensors.torch import load_file

from tests import stand_in_vllm
from tests.files import write_jsonl
from tests.methods.cases import ENTRIES
from tests.mock_teacher import MockTeacher, completion
from trl_shaping.analysis import diagnose, read_rollouts, replay, write_report
from trl_shaping.cli import main
from trl_shaping.methods import VANE, ShapingMethod
from trl_shaping.methods.registry import build_method
from trl_shaping.rewards import JudgeReward, group_reward
from trl_shaping.trainers.logs.rollout_logging import RolloutLogger

if not hasattr(trl, "AsyncGRPOTrainer"):
    pytest.skip("needs TRL 1.20", allow_module_level=True)

from tests import async_rollouts
from tests.async_rollouts import assert_as_the_synchronous_trainer, run_loop
from trl_shaping import AsyncShapedGRPOConfig, AsyncShapedGRPOTrainer

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*logged but not trained on")]


def letter_counts(texts):
    return [[1.0, *map(text.count, "abcdefghij")] for text in texts]


METHODS = {name: [entry] for name, entry in ENTRIES.items() if name not in ("zvp", "live_tokens")}
METHODS |= {"ears": ["ears"], "vane": [VANE(embedding_model=letter_counts)]}
METHODS |= {"list": [*METHODS["vane"], "length_penalty", "ears", "repeat_penalty"]}


@pytest.fixture
def served(model, monkeypatch):
    llm = stand_in_vllm.LLM(model, "processed_logprobs")
    async_rollouts.install(monkeypatch, llm)
    with stand_in_vllm.serving(llm) as llm.url:
        yield llm


@pytest.fixture
def build(model, served, tmp_path):
    return lambda methods, **settings: async_rollouts.build(model, tmp_path, served.url, methods, **settings)


@pytest.mark.parametrize("name", METHODS)
def test_the_loop_gives_the_advantages_of_the_synchronous_trainer(build, model, tmp_path, name):
    of_level_groups = assert_as_the_synchronous_trainer(model, tmp_path, run_loop(build(METHODS[name])), METHODS[name])
    assert (of_level_groups > 0) == (name == "list" or build_method(METHODS[name][0]).acts_on_level_groups)


def test_its_log_is_written_after_each_steps_worth_of_groups(build, tmp_path, monkeypatch):
    waiting, add = [], RolloutLogger.add
    monkeypatch.setattr(
        RolloutLogger, "add", lambda log, *args, **more: add(log, *args, **more) or waiting.append(len(log.unwritten))
    )
    run_loop(build(["maxrl"], per_device_train_batch_size=8))
    assert (len(waiting) >= 8, max(waiting)) == (True, 2)


def test_the_analyses_read_its_log(build, tmp_path):
    scored = run_loop(build(["explore", "ears"]))
    log = read_rollouts(tmp_path)
    assert list(log.filter(like="rewards/")) == ["rewards/accuracy_reward", "rewards/format_reward"]
    trained = {round(sample.advantage, 4) for _, samples in scored for sample in samples}
    assert trained <= {round(value, 4) for value in log["advantage"].tolist()}
    assert (len(log) >= 32, log["group"].nunique() * 4, "transcript" in log) == (True, len(log), False)
    assert replay(tmp_path, {"own": "own"}).summary["max_change"]["own"] < 1e-5
    assert diagnose(tmp_path).correctness.reward == "accuracy_reward"
    assert "accuracy_reward" in write_report(tmp_path, tmp_path / "report.html").read_text()


def test_with_no_method_the_advantages_are_the_async_trainers_own(build):
    scored = run_loop(build([], reward_weights=[1, 0]))
    assert any(samples for _, samples in scored)
    for group, samples in scored:
        rewards = np.array(async_rollouts.accuracy_reward(group.completions_ids, **group.reward_kwargs))
        expected = (rewards - rewards.mean()) / (rewards.std() + 1e-8) if rewards.std() else []
        assert [sample.advantage for sample in samples] == pytest.approx(expected)


def test_the_rollout_process_gets_the_whole_config(build):
    trainer = build([], hub_token="hf_s3cr3tvalue", chat_template_kwargs={"end_token": "w3"})
    trainer.save_model()
    sent = pickle.loads(pickle.dumps(trainer.rollout_worker._loop_kwargs["config"]))
    assert (sent.hub_token, sent.chat_template_kwargs) == ("hf_s3cr3tvalue", {"end_token": "w3"})
    assert b"s3cr3t" not in (Path(trainer.args.output_dir) / "training_args.bin").read_bytes()


@pytest.mark.parametrize("centres", [False, True])
def test_the_loss_gets_only_the_logprobs_that_trl_asked_for(build, centres):
    scored = run_loop(build(["ears"], score_centering=centres, num_sampler_logprobs=3))
    assert max(sample.sampler_ids.shape[1] for _, samples in scored for sample in samples) == (4 if centres else 0)


@pytest.mark.parametrize(
    ("methods", "settings", "message"),
    [
        (["zvp"], {}, "gives each token an advantage"),
        (["gigpo"], {}, "gives each turn an advantage"),
        ([{"name": "distill", "teacher": "any"}], {}, "gives each token an advantage"),
        (["live_tokens"], {}, "needs a whole batch"),
        (["dapo"], {}, "settings of the synchronous trainer"),
        (["count_bonus"], {"save_strategy": "steps"}, "a checkpoint cannot hold it"),
        ([VANE(embedding_model="policy")], {}, "no policy to embed with"),
        (["ears"], {"top_k": 50}, "no longer give the token entropy"),
        ([{"name": "pass_at_k", "k": 4}], {}, "num_generations"),
        ([], {"reward_weights": [1]}, "2 reward_funcs but 1 reward_weights"),
    ],
)
def test_what_cannot_work_is_refused_at_the_start(build, methods, settings, message):
    with pytest.raises(ValueError, match=message):
        build(methods, **settings)


@pytest.mark.slow
def test_a_method_with_no_module_trains_and_its_step_goes_on_after_a_resume(build, tmp_path):
    class NotesTheStep(ShapingMethod):
        def shape_advantages(self, groups, advantages):
            with (tmp_path / "steps").open("a") as file:
                print(groups.step, groups.total_steps, file=file)
            return advantages

    def steps_seen(checkpoint, **settings):
        (tmp_path / "steps").write_text("")
        build([NotesTheStep()], save_strategy="steps", save_steps=3, max_staleness=1, **settings).train(checkpoint)
        return {tuple(map(int, line.split())) for line in (tmp_path / "steps").read_text().splitlines()}

    assert {(0, 3)} < steps_seen(None) <= {(step, 3) for step in range(4)}
    assert {(3, 6)} < steps_seen(True, max_steps=6) <= {(step, 6) for step in range(3, 7)}


@pytest.mark.slow
def test_vane_and_ears_train_from_a_config(model, embedder, served, tmp_path):
    rows = [{"prompt": [{"role": "user", "content": f"q{i}"}], "answer": "x + x"} for i in range(8)]
    config = async_rollouts.settings(tmp_path / "out", served.url, reward_weights=None, learning_rate=0.01)
    config |= {"model_name_or_path": model, "dataset_name": str(write_jsonl(tmp_path / "data.jsonl", rows))}
    config |= {"method": ["vane", "ears"], "vane_embedding_model": embedder, "ears_alpha": 1}
    config |= {"max_staleness": 1}  # so that the last step needs a group from later weights, whatever the timing
    config |= {"reward_funcs": ["math_correctness_reward", {"name": "tests.tiny.token_reward", "weight": 0.5}]}
    (tmp_path / "async.yaml").write_text(json.dumps(config))
    main(["train-async", "--config", str(tmp_path / "async.yaml")])

    logs = json.loads((tmp_path / "out/trainer_state.json").read_text())["log_history"][:-1]
    assert [log["grad_norm"] > 0 for log in logs] == [True] * 3
    assert logs[0]["shaping/advantage_change"] > 0.01
    assert logs[0]["ears/alpha"] == 1
    steps = read_rollouts(tmp_path / "out")["step"]
    assert steps.min() == 0 < steps.max()
    used = json.loads((tmp_path / "out/run.json").read_text())["methods"]
    assert [method["name"] for method in used] == ["vane", "ears"]
    before, after = (
        load_file(f"{folder}/model.safetensors")["model.norm.weight"] for folder in (model, tmp_path / "out")
    )
    assert not torch.equal(before, after)
    assert torch.equal(served.model.model.norm.weight, after)


def test_a_group_reward_and_sources_work_in_the_loop(model, served, tmp_path):
    @group_reward
    async def place(prompt, completions, number):
        return [number + place for place in range(len(completions))]

    data = async_rollouts.chats().map(lambda row: {"kind": "ab"[row["number"] % 2]})
    args = AsyncShapedGRPOConfig(**async_rollouts.settings(tmp_path, served.url, source_column="kind"))
    rewards = [{"name": place, "sources": ["a"]}, {"name": async_rollouts.accuracy_reward, "sources": ["b"]}]
    run_loop(AsyncShapedGRPOTrainer(model, rewards, args, data, methods=[{"name": "maxrl", "sources": ["b"]}]))
    log = read_rollouts(tmp_path)
    assert log.query("source == 'b'")["rewards/place"].isna().all()
    for _, group in log.query("source == 'a'").groupby("group"):
        assert list(group["rewards/place"]) == [int(group["prompt"].iloc[0][-1]) + place for place in range(4)]
    assert (set(log["source"]), replay(tmp_path, {"own": "own"}).summary["max_change"]["own"] < 1e-5) == (
        {"a", "b"},
        True,
    )


def test_gates_clips_and_schedules_work_and_a_judges_requests_overlap(model, served, tmp_path):
    together = threading.Barrier(2)
    seen = []

    async def bonus(completion_ids, number, **kwargs):
        seen.extend(async_rollouts.accuracy_reward(completion_ids, number))
        return [5.0] * len(number)

    def judged(question, attempt):
        with contextlib.suppress(threading.BrokenBarrierError):
            if len(judge.calls) > 1:  # TRL starts more groups only once it has seen one
                together.wait(20)
                together.abort()
        case = json.loads(
            next(call for call in judge.calls if call.question == question).body["messages"][1]["content"]
        )
        return completion(json.dumps({"scores": dict.fromkeys(case["completions"], 0.5)}))

    with MockTeacher() as judge:
        judge.script = judged
        entries = [
            {"name": bonus, "only_if": "accuracy", "clip": [0, 2], "weight": {"start": 0.25, "end": 1}},
            {"name": async_rollouts.accuracy_reward, "label": "accuracy"},
            JudgeReward("m", judge.url),
        ]
        settings = async_rollouts.settings(tmp_path, served.url, reward_weights=None, max_concurrent_rollouts=16)
        chats = async_rollouts.chats().map(lambda row: {"prompt": [{"role": "user", "content": f"q{row['number']}?"}]})
        run_loop(AsyncShapedGRPOTrainer(model, entries, AsyncShapedGRPOConfig(**settings), chats))
        judge.shutdown()
    log = read_rollouts(tmp_path)
    assert (set(seen), judge.most_at_once > 1) == ({1}, True)
    assert list(log["rewards/bonus"]) == list(2 * log["rewards/accuracy"])
    assert list(log["reward"]) == list(1.5 * log["rewards/accuracy"] + log["rewards/judge_reward"].fillna(0))
