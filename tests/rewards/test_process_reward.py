import json
import math
import os
import pickle
import shutil
import sys
from pathlib import Path

import pytest
import torch
import yaml
from datasets import Dataset
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from transformers import LlamaForSequenceClassification
from transformers.integrations import deepspeed
from trl import GRPOConfig, GRPOTrainer

from tests import tiny
from tests.files import write_jsonl
from tests.processes import python
from trl_shaping import EARSTrainer
from trl_shaping._utils.loading import apart_from_training
from trl_shaping.answers.tags import reasoning_of
from trl_shaping.experiments.self_check import reference
from trl_shaping.experiments.self_check.reference import plain_pass
from trl_shaping.experiments.training import build_trainer
from trl_shaping.functional import aggregate_heads
from trl_shaping.rewards import GatedProcessReward, math_correctness_reward, set_correctness_reward
from trl_shaping.tasks import load_task
from trl_shaping.tasks.prompts import question_of


@pytest.fixture(scope="module")
def reward(reward_model):
    return GatedProcessReward(reward_model, batch_size=3)


@pytest.fixture
def rows_scored(monkeypatch):
    sizes, forward = [], LlamaForSequenceClassification.forward

    def counting(self, input_ids, **kwargs):
        sizes.append(len(input_ids))
        return forward(self, input_ids, **kwargs)

    monkeypatch.setattr(LlamaForSequenceClassification, "forward", counting)
    return sizes


def top_two(reward, question, trace):
    return sum(sorted(reward.head_scores([question], [trace])[0].tolist())[-2:]) / 2


def answered(*answers):
    return [f"<think>trace {'x' * i}</think><answer>{answer}</answer>" for i, answer in enumerate(answers)]


@pytest.mark.parametrize(
    ("options", "expected"),
    [({}, 0.7), ({"top_w": 1}, 0.8), ({"top_w": 3}, 0.5), ({"top_w": 4}, 0.3), ({"aggregation": "median"}, 0.35)],
)
def test_worked_aggregations(reward, reward_model, options, expected):
    assert aggregate_heads(torch.tensor([[0.1, 0.8, -0.3, 0.6]]), **options).tolist() == [pytest.approx(expected)]
    scores = GatedProcessReward(reward_model, **options)(["q"], answered("A"), answer=["A"])
    assert scores == aggregate_heads(reward.head_scores(["q"], answered("A")), **options).tolist()


def test_the_median_of_three_heads_is_the_middle_one():
    assert aggregate_heads(torch.tensor([4.0, 1, 2]), aggregation="median") == 2


class TestGate:
    def test_only_correct_answers_reach_the_model_and_the_rest_get_exactly_zero(self, reward, rows_scored):
        texts, golds = answered("A, C", "A", "B", "A, B, C", "", "CA", "A"), ["A, C"] * 6 + [None]
        scores = reward(["q"] * 7, texts, answer=golds)
        assert rows_scored == [2]
        paid = [pytest.approx(top_two(reward, "q", texts[i]), abs=1e-5) for i in (0, 5)]
        assert scores == [paid[0], 0, 0, 0, 0, paid[1], None]
        assert 0 != scores[0] != scores[5] != 0

    def test_a_batch_with_nothing_correct_runs_no_model(self, reward, rows_scored):
        assert (reward(["q"] * 2, answered("B", "C"), answer=["A"] * 2), rows_scored) == ([0, 0], [])

    def test_off_it_needs_no_gold(self, reward, reward_model):
        assert GatedProcessReward(reward_model, gate=None)(["q"], answered("?")) == [
            pytest.approx(top_two(reward, "q", "trace"))
        ]

    def test_any_correctness_reward_serves(self, reward_model):
        maths = GatedProcessReward(reward_model, gate=math_correctness_reward)
        assert list(map(bool, maths(["q"] * 2, answered("1/2", "2"), solution=[0.5] * 2))) == [True, False]
        gated = GatedProcessReward(reward_model, gate=lambda **_: [0.5, 0.4, math.nan], gate_threshold=0.5)
        first, *rest = gated(["q"] * 3, answered("", "", ""))
        assert (bool(first), rest) == (True, [0, None])

    def test_an_empty_trace_is_paid_unless_reasoning_is_required(self, reward, reward_model):
        batch = {"prompts": ["q"], "completions": ["<think> </think><answer>A</answer>"], "answer": ["A"]}
        assert reward(**batch) != GatedProcessReward(reward_model, require_reasoning=True)(**batch) == [0]


class TestInput:
    @given(traces=st.lists(st.text("ab <\n", max_size=60) | st.just("a<pad>"), min_size=1, max_size=7))
    def test_a_score_does_not_depend_on_padding_or_the_rest_of_its_batch(self, reward, traces):
        alone = torch.cat([reward.head_scores(["q"], [trace]) for trace in traces])
        torch.testing.assert_close(reward.head_scores(["q"] * len(traces), traces), alone, atol=1e-4, rtol=0)

    def test_the_question_and_the_reasoning_count_and_the_answer_block_does_not(self, reward):
        texts = [f"<think>{trace}</think><answer>{answer}</answer>" for trace, answer in ("xA", "xB", "yA", "xA")]
        first, same, other_trace, other_question = reward.head_scores(["q", "q", "q", "r"], texts).tolist()
        assert other_trace != first == same != other_question

    @pytest.mark.parametrize(
        ("completion", "reasoning"),
        [
            ("<think> so </think> aside <answer>A</answer>", "so"),
            ("so</think><answer>A</answer>", "so"),
            ("<think>so <answer>B</answer></think><answer>A</answer>", "so"),
            ("<think>use <answer> tags</think>", "use  tags"),
            ("<think>a</think><think>b</think>", "a\nb"),
            ("<think>unfinished", "unfinished"),
            ("<think>\n</think>prose <answer>A</answer>", "prose"),
            ("prose <answer>A, ", "prose"),
            ("<answer>A</answer>", ""),
        ],
    )
    def test_what_counts_as_reasoning(self, completion, reasoning):
        assert reasoning_of(completion) == reasoning_of(reasoning) == reasoning

    def test_string_and_chat_prompts_are_the_same_question(self):
        [question] = {question_of(load_task("number_sets", "test", chat=chat)[0]["prompt"]) for chat in (True, False)}
        assert question.splitlines()[-1].startswith("D. ")
        assert question_of(question) == question

    def test_a_trace_far_past_the_window_is_scored(self, reward, caplog):
        assert reward.head_scores(["q"], ["长 x" * 33_000]).isfinite().all()
        assert "lose their middle" in caplog.text


class TestInTrainers:
    @pytest.mark.parametrize("trainer_class", [GRPOTrainer, EARSTrainer])
    def test_it_is_weighted_logged_and_frozen(self, model, reward, reward_model, tmp_path, trainer_class):
        tokenizer = tiny.tokenizer()
        texts = [f"so {'x' * i}<answer>{answer}</answer>" for i, answer in enumerate(["A, C", "A", "AC", "B"])]
        process = GatedProcessReward(reward_model)
        args = GRPOConfig(
            **tiny.settings(tmp_path, max_steps=1, per_device_train_batch_size=4, reward_weights=[1, 0.5])
        )
        data = Dataset.from_dict({"prompt": ["q"], "answer": ["A, C"]})
        rewards, rollout = [set_correctness_reward, process], tiny.scripted(texts)
        trainer = trainer_class(model, rewards, args, data, processing_class=tokenizer, rollout_func=rollout)
        ids = rollout(["q"] * 4, trainer)
        uncertainty = [
            plain_pass(trainer.model, *row, 1.0)["uncertainty"] for row in zip(*[*ids.values()][:2], strict=True)
        ]
        trainer.train()

        paid = [top_two(reward, "q", trace) for trace in ("so", "so xx")]
        totals = [1 + paid[0] / 2, -0.5, 1 + paid[1] / 2, -1]
        expected = reference.grpo(totals) if trainer_class is GRPOTrainer else reference.ears(totals, uncertainty, 0.5)
        assert list(trainer._logs["advantages"]) == pytest.approx(expected, abs=1e-4)
        log = trainer.state.log_history[0]
        assert log["rewards/gated_process_reward/mean"] == pytest.approx(sum(paid) / 4, abs=1e-5)
        assert (log["process/paid_share"], top_two(process, "q", "so")) == (0.5, paid[0])

    @pytest.mark.parametrize(
        ("options", "paid"),
        [({}, False), ({"gate": "off"}, True), ({"gate": {"name": "set_correctness_reward", "letters": "AB"}}, True)],
    )
    def test_from_our_yaml(self, model, reward_model, tmp_path, options, paid):
        config = tiny.settings(tmp_path / "out") | {
            "model_name_or_path": model,
            "dataset_name": "number_sets" if not options else str(tmp_path / "data.jsonl"),
            "reward_funcs": [
                {"name": "GatedProcessReward", "weight": 0.5, "model_name_or_path": reward_model} | options
            ],
        }
        write_jsonl(tmp_path / "data.jsonl", [{"prompt": "q", "answer": "A"}] * 2)
        (tmp_path / "config.yaml").write_text(yaml.safe_dump(config))
        trainer = build_trainer(tmp_path / "config.yaml")
        assert trainer.reward_weights.tolist() == [0.5]
        assert bool(trainer.reward_funcs[0](["q"], answered("A, D"), answer=["A"])[0]) == paid

    @pytest.mark.slow
    def test_stock_trl_grpo_takes_a_two_line_module(self, model, reward_model, tmp_path):
        (tmp_path / "my_rewards.py").write_text(
            "from trl_shaping.rewards import GatedProcessReward\n"
            f"process = GatedProcessReward({reward_model!r}, gate=None)\n"
        )
        write_jsonl(tmp_path / "data/train.jsonl", [{"prompt": f"q{i}"} for i in range(4)])
        config = tiny.settings("out", max_steps=1, save_strategy="steps", save_steps=1)
        config |= {"model_name_or_path": model, "dataset_name": "data", "reward_funcs": ["my_rewards.process"]}
        (tmp_path / "config.yaml").write_text(yaml.safe_dump(config))
        python(Path(sys.executable).with_name("trl"), "grpo", "--config", "config.yaml", cwd=tmp_path)
        log = json.loads((tmp_path / "out/checkpoint-1/trainer_state.json").read_text())["log_history"][0]
        assert log["rewards/gated_process_reward/std"] > 0


class TestLoading:
    def test_it_pickles_without_its_weights_and_loads_without_using_random_numbers(self, reward):
        expected, pickled, state = top_two(reward, "q", "so"), pickle.dumps(reward), torch.get_rng_state()
        assert (len(pickled) < 2000, top_two(pickle.loads(pickled), "q", "so")) == (True, expected)
        assert torch.equal(torch.get_rng_state(), state)

    def test_the_policys_sharding_is_suspended(self, monkeypatch):
        config = type("Zero3", (), {"is_zero3": lambda self: True})()
        monkeypatch.setattr(deepspeed, "_hf_deepspeed_config_weak_ref", lambda: config)
        monkeypatch.setenv("FSDP_CPU_RAM_EFFICIENT_LOADING", "true")

        def sharding():
            return deepspeed.is_deepspeed_zero3_enabled(), os.environ.get("FSDP_CPU_RAM_EFFICIENT_LOADING")

        with apart_from_training():
            assert sharding() == (False, None)
        assert sharding() == (True, "true")

    @pytest.mark.parametrize(
        ("options", "message"),
        [
            ({"top_w": 5}, "number of heads, 4"),
            ({"aggregation": "medain"}, "Did you mean 'median'"),
            ({"gate": "set_correctness_reward"}, "plain reward function"),
            ({"dtype": "bf16"}, "Did you mean 'bfloat16'"),
            ({"model_name_or_path": "/no/such/model"}, "Cannot load the reward model"),
        ],
    )
    def test_bad_arguments_are_refused(self, reward_model, options, message):
        with pytest.raises(ValueError, match=message):
            GatedProcessReward(**{"model_name_or_path": reward_model} | options)

    def test_another_kind_of_model_or_a_newer_format_is_refused(self, model, reward_model, tmp_path):
        with pytest.raises(ValueError, match="is not a process reward model"):
            GatedProcessReward(model)
        config = shutil.copytree(reward_model, tmp_path / "newer") / "config.json"
        config.write_text(config.read_text().replace('"format_version": 1', '"format_version": 2'))
        with pytest.raises(ValueError, match="format version 2"):
            GatedProcessReward(config.parent)

    @pytest.mark.parametrize(("fill", "message"), [(math.nan, "gave NaN"), (None, "lacks the weights score")])
    def test_broken_heads_stop_the_run(self, reward_model, tmp_path, fill, message):
        file = shutil.copytree(reward_model, tmp_path / "broken") / "model.safetensors"
        weights = {name: weight.clone() for name, weight in load_file(file).items()}
        heads = weights.pop("score.weight")
        save_file(weights | ({} if fill is None else {"score.weight": heads.fill_(fill)}), file)
        with pytest.raises(ValueError, match=message):
            GatedProcessReward(file.parent).head_scores(["q"], ["so"])
