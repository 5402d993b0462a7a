"""Evaluation on the real engine, in this process and through `vllm serve`, against transformers."""

import json
from functools import partial

import pytest

from tests import agent
from tests.files import read_jsonl, write_jsonl
from trl_shaping.evaluation import evaluate
from trl_shaping.experiments import warm_start
from trl_shaping.experiments.suite import starts

from . import cpu_build

pytestmark = pytest.mark.vllm


@pytest.fixture(params=["in process", "server"])
def engine(request, real_vllm):
    if request.param == "server":
        return {"vllm_server_base_url": request.getfixturevalue("real_server")}
    return {"use_vllm": True, "vllm_kwargs": cpu_build.OPTIONS}


@pytest.fixture
def evaluated(wide_model, tmp_path):
    """The samples, and the task's results. Half of the prompts nearly fill the window."""
    prompts = [f"{i}{'q' * size}" for i in range(4) for size in (2, cpu_build.WINDOW - 4)]
    task = write_jsonl(tmp_path / "task.jsonl", [{"prompt": prompt, "answer": 1} for prompt in prompts])

    def evaluated(name, **keys):
        evaluate(model_name_or_path=wide_model, tasks=task, output_dir=tmp_path / name, max_new_tokens=20, **keys)
        results = json.loads((tmp_path / name / "results.json").read_text())["tasks"]["task"]
        return read_jsonl(tmp_path / name / "samples/task.jsonl")[1:], results

    return evaluated


def test_greedy_completions_and_the_real_limit_are_those_of_transformers(evaluated, engine, caplog):
    samples, results = evaluated("vllm", temperature=0, **engine)
    assert "so a completion is cut off after 3 to 20" in caplog.text
    assert (samples, results) == evaluated("transformers", temperature=0)
    assert results["new_token_limit"] == {"window": cpu_build.WINDOW, "least": 3, "most": 20}
    assert {sample["finish_reason"] for sample in samples} == {"stop", "length"}


def test_samples_differ_from_each_other_and_come_again_with_the_seed(evaluated, engine):
    samples, _ = evaluated("first", num_samples=4, temperature=1, **engine)
    assert len({sample["completion"] for sample in samples}) > 24
    assert samples == evaluated("again", num_samples=4, temperature=1, **engine)[0]


def test_an_agents_greedy_episodes_are_the_trainers(real_vllm, tmp_path, monkeypatch):
    monkeypatch.setattr(starts, "tiny_llama", partial(starts.tiny_llama, head_dim=64))  # as vLLM's attention needs
    start = str(warm_start(dataset_name="corridor", output_dir=tmp_path))
    expected = agent.trainers_greedy_episodes(start, tmp_path)
    _, saved = agent.evaluated_episodes(start, tmp_path, use_vllm=True, vllm_kwargs=cpu_build.OPTIONS)
    assert {one["prompt"][0]["content"]: (one["messages"], one["reward"]) for one in saved} == expected
    assert max(one["turns"] for one in saved) > 2
