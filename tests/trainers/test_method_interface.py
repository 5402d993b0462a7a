"""What a trainer gives a method, keeps of it and refuses."""

import json
from collections import Counter
from pathlib import Path

import pytest
import torch
import trl
from datasets import Dataset
from transformers import AutoModelForCausalLM

from tests import method_worker, tiny
from tests.methods.cases import ENTRIES
from tests.same_update import SETTINGS, assert_same_update, flat_weights, some_equal, trained
from trl_shaping import ShapedGRPOConfig, ShapedGRPOTrainer, VANEConfig, VANETrainer
from trl_shaping.analysis import read_rollouts, replay
from trl_shaping.experiments import train
from trl_shaping.methods import PODS, CountBonus, ShapingMethod
from trl_shaping.rewards import math_correctness_reward


class Watcher(ShapingMethod):
    def __init__(self, *needs):
        self.seen, self.tokens, self._needs = [], [], needs

    @property
    def needs(self):
        return self._needs

    def shape_advantages(self, groups, advantages):
        self.seen.append(groups)
        return advantages


@pytest.fixture
def scripted(model, tmp_path):
    return lambda *methods, **settings: method_worker.build(model, tmp_path, list(methods), **settings)


class TestSignals:
    def test_none_is_collected_unless_needed(self, scripted):
        scripted(watcher := Watcher(), max_steps=1).train()
        absent = ("uncertainty", "logprobs", "embeddings", "texts", "rows", "prompt_keys", "answer_keys")
        assert {getattr(watcher.seen[0], name) for name in absent} == {None}

    def test_each_belongs_to_its_rollout_and_keys_hold_between_steps(self, scripted):
        trainer = scripted(watcher := Watcher("correct", "texts", "prompts", "answers"), reward_weights=[2, -30])
        trainer.train()
        trainer.evaluate()
        assert [groups.is_training for groups in watcher.seen] == [True] * 3 + [False]
        prompts, answers = set(), set()
        for groups in watcher.seen:
            texts = [text for group in groups.texts for text in group]
            assert groups.correct.flatten().tolist() == method_worker.accuracy_reward(texts)
            by_format = groups.rewards_by_function["format_reward"]
            assert by_format.flatten().tolist() == pytest.approx(method_worker.format_reward(texts))
            torch.testing.assert_close(groups.rewards, 2 * groups.correct - 30 * by_format)
            assert all(row == method_worker.rows()[row["number"]] for row in groups.rows)
            prompts |= set(zip([row["number"] for row in groups.rows], groups.prompt_keys, strict=True))
            answers |= set(zip([text[-1] for text in texts], groups.answer_keys.flatten().tolist(), strict=True))
        for pairs in (prompts, answers):
            assert len(pairs) == len(dict(pairs)) == len({key for _, key in pairs}) > 2

    @pytest.mark.parametrize("route", ["transformers", "colocate", "server", "rollout_func"])
    def test_logprobs_are_those_of_a_plain_pass(self, build, model, vllm, route, caplog):
        rollouts, watcher = [], Watcher("logprobs")

        def reward(prompts, completion_ids, **kwargs):
            rollouts.extend(zip(tiny.tokenizer()(prompts)["input_ids"], completion_ids, strict=True))
            return tiny.token_reward(completion_ids)

        settings = {"max_steps": 1, "learning_rate": 0, "temperature": 0.7}
        settings |= vllm(model, route) if route in ("colocate", "server") else {}
        playing = {"rollout_func": tiny.scripted(["a", "bcd", "ef"])} if route == "rollout_func" else {}
        build(ShapedGRPOTrainer, rewards=reward, settings=settings, methods=[watcher], **playing).train()
        policy, expected = AutoModelForCausalLM.from_pretrained(model), []
        for prompt, completion in rollouts:
            logits = policy(torch.tensor([prompt + completion])).logits[0, len(prompt) - 1 : -1] / 0.7
            expected.append(logits.log_softmax(-1)[range(len(completion)), completion].mean().item())
        assert watcher.seen[0].logprobs.flatten().tolist() == pytest.approx(expected, abs=1e-4)
        assert ("one more pass" in caplog.text) == bool(playing)

    def test_a_token_method_sees_its_rollouts_values(self, scripted):
        class PerToken(Watcher):
            def token_advantages(self, tokens):
                self.tokens.append(tokens)
                return -tokens.advantages

        (trainer := scripted(method := PerToken("lengths"), max_steps=1)).train()
        for tokens in method.tokens:
            assert torch.equal(tokens.rollout["length"], tokens.mask.sum(1, keepdim=True).float())
            torch.testing.assert_close(tokens.rollout["plain_advantage"], tokens.advantages[:, :1])
            parts = tokens.rollout["correct"] + tokens.rollout["rewards/format_reward"]
            torch.testing.assert_close(tokens.rollout["reward"], parts)
        assert (len(method.tokens), trainer.state.log_history[0]["shaping/sign_flips"]) == (2, 1)


class TestCorrectness:
    def test_an_ambiguous_reward_is_refused_and_a_named_one_is_used(self, build):
        rewards, watcher = [tiny.token_reward, method_worker.format_reward], Watcher("correct")
        with pytest.raises(ValueError, match="correctness_reward to one of: token_reward, format_reward"):
            build(ShapedGRPOTrainer, rewards=rewards, methods=["maxrl"])
        settings = {"correctness_reward": "token_reward", "correct_threshold": 2, "max_steps": 1}
        build(ShapedGRPOTrainer, ShapedGRPOConfig, rewards, settings, methods=[watcher]).train()
        values = watcher.seen[0].rewards_by_function["token_reward"]
        expected = (values == 2).float().where(~values.isnan(), torch.nan)
        torch.testing.assert_close(watcher.seen[0].correct, expected, equal_nan=True)

    def test_a_reward_that_would_not_be_trained_on_is_warned_of(self, scripted):
        with pytest.warns(UserWarning, match="format_reward is logged but not trained on"):
            scripted("majority_vote")


class TestState:
    def test_it_survives_a_resume_and_evaluation(self, scripted, tmp_path):
        (whole := scripted(CountBonus(), max_steps=5, save_strategy="steps", save_steps=2)).train()
        (resumed := scripted(CountBonus(), max_steps=5, eval_strategy="steps", eval_steps=1)).train(
            tmp_path / "checkpoint-2"
        )
        assert resumed.methods[0].counts == whole.methods[0].counts
        assert whole.methods[0].counts.total() == 60
        assert replay(tmp_path, {"own": "own"}).summary["max_change"]["own"] < 1e-6

    def test_version_1_is_read_and_a_lack_is_warned_of(self, scripted, tmp_path):
        scripted(max_steps=1, save_strategy="steps", save_steps=1).train()
        with pytest.warns(UserWarning, match="no state for CountBonus"):
            scripted(CountBonus(), max_steps=1).train(True)
        methods = {"CountBonus": {"dict": [["counts", {"dict": [["q 1", 3]]}]]}}
        stored = {"format_version": 1, "batches_drawn": None, "methods": methods}
        (tmp_path / "checkpoint-1/shaping_state.json").write_text(json.dumps(stored))
        scripted(method := CountBonus(), max_steps=1).train(True)
        assert method.counts == Counter({"q 1": 3})

    def test_state_that_cannot_be_saved_is_refused_before_the_first_step(self, scripted):
        class Unsavable(CountBonus):
            def state_dict(self):
                return {"file": Path()}

        with pytest.raises(ValueError, match=r"In Unsavable\.state_dict\(\), a \w*Path cannot be saved"):
            scripted(Unsavable()).train()


@pytest.mark.parametrize(
    ("methods", "settings", "reason"),
    [
        (["maxrl", "ears"], {}, "MaxRL and EARS each compute advantages"),
        (["vane", "weighted_reinforce"], {}, "VANE has no meaning before WeightedReinforce"),
        (["unlikeliness", "majority_vote"], {}, "Unlikeliness has no meaning before MajorityVote"),
        (["zvp", "ent_adv"], {}, "each compute per-token advantages"),
        (["pass_at_k"], {}, "k=4 has no meaning with num_generations=4"),
        ([{"name": "pods", "keep": 5}], {}, "cannot keep 5"),
        ([ENTRIES["pods"]], {"entropy_coef": 0.1}, "no meaning with an entropy bonus"),
        (["live_tokens"], {"loss_type": "grpo"}, 'no meaning with loss_type "grpo"'),
        (["live_tokens", "repeat_penalty"], {}, "must come after RepeatPenalty"),
        (["zvp", "live_tokens"], {}, "no meaning with ZVP"),
        (["maxrl"], {"scale_rewards": "batch"}, "no meaning with MaxRL"),
        *(
            ([name], {"multi_objective_aggregation": "normalize_then_sum"}, '"normalize_then_sum" has no meaning')
            for name in ("maxrl", "ngrpo", "unlikeliness", "majority_vote", "ears")
        ),
    ],
)
def test_a_combination_with_no_meaning_is_refused(scripted, methods, settings, reason):
    with pytest.raises(ValueError, match=reason):
        scripted(*methods, **settings)


@pytest.mark.parametrize("name", ENTRIES)
def test_each_method_trains_from_yaml_beside_ears_or_vane(config_file, tmp_path, name):
    entry, vane = ENTRIES[name], {"name": "vane", "embedding_model": "policy"}
    reads_no_rewards = name in ("maxrl", "pass_at_k", "weighted_reinforce")
    methods = [entry] if reads_no_rewards else [entry, vane, *["ears"] * (name != "ngrpo")]
    rewards = None if name == "majority_vote" else ["tests.tiny.token_reward"]
    train(config_file(method=methods, reward_funcs=rewards, answer_extractor="tests.tiny.parity_answer", max_steps=1))
    assert read_rollouts(tmp_path / "out")["advantage"].abs().max() > 0.05
    assert replay(tmp_path / "out", {"own": "own"}).summary["max_change"]["own"] < 1e-4


def test_normalize_then_sum_gives_stock_advantages(model, tmp_path):
    rewards = [some_equal, tiny.token_reward]
    settings = SETTINGS | {"multi_objective_aggregation": "normalize_then_sum", "reward_weights": [1, 0.3]}
    stock = trained(trl.GRPOTrainer, model, rewards, trl.GRPOConfig(**tiny.settings(tmp_path, **settings)))
    args = ShapedGRPOConfig(**tiny.settings(tmp_path, **settings))
    assert_same_update(trained(ShapedGRPOTrainer, model, rewards, args, methods=[Watcher()]), stock)


def update_of(trainer):
    before = flat_weights(trainer)
    trainer.train()
    return {"update": (flat_weights(trainer) - before).tolist(), "logs": trainer.state.log_history[:-1]}


def stock_update(model, folder, texts, size, **settings):
    args = trl.GRPOConfig(**tiny.settings(folder, num_generations=size, **settings))
    data, rollout = Dataset.from_dict({"prompt": ["q"] * (len(texts) // size)}), tiny.scripted(texts)
    return update_of(trl.GRPOTrainer(model, count_of_a, args, data, rollout_func=rollout))


def count_of_a(completions, **kwargs):
    return [float(text.count("a")) for text in completions]


@pytest.mark.parametrize(
    ("method", "texts", "left", "size", "settings"),
    [
        *(
            (PODS(keep=2), ["aa", "b", "axxxx", "aaay"], ["b", "aaay"], 2, {"loss_type": loss_type})
            for loss_type in ("dapo", "grpo", "dr_grpo", "sapo", "cispo")
        ),
        ("live_tokens", ["aa", "b", "ax", "y", "b", "cccc", "d", "ee"], ["aa", "b", "ax", "y"], 4, {}),
    ],
)
def test_the_update_is_stocks_on_a_batch_without_the_other_rows(model, tmp_path, method, texts, left, size, settings):
    settings = SETTINGS | settings | {"max_steps": 1, "max_grad_norm": 1e9}
    stock = stock_update(model, tmp_path, left, size, per_device_train_batch_size=len(left) // 2, **settings)
    args = ShapedGRPOConfig(**tiny.settings(tmp_path, per_device_train_batch_size=len(texts) // 2, **settings))
    data, rollout = Dataset.from_dict({"prompt": ["q"] * (len(texts) // 4)}), tiny.scripted(texts)
    ours = ShapedGRPOTrainer(model, count_of_a, args, data, rollout_func=rollout, methods=[method])
    assert_same_update(update_of(ours), stock)


class TestMetrics:
    def log(self, build, methods, **kwargs):
        rollout = tiny.scripted(["aaa", "a", "b", "b", *"cccc"])
        settings = {"max_steps": 1, "scale_rewards": "none"}
        trainer = build(
            ShapedGRPOTrainer, rewards=count_of_a, settings=settings, methods=methods, rollout_func=rollout, **kwargs
        )
        trainer.train()
        return trainer.state.log_history[0]

    def test_sign_flips_and_the_mean_change(self, build):
        class Shift(ShapingMethod):
            def shape_advantages(self, groups, advantages):
                return advantages + torch.tensor([-3.0, 1, 0.5, 0])  # from 2, 0, -1, -1 and from 0, 0, 0, 0

        log = self.log(build, [Shift()])
        assert (log["shaping/sign_flips"], log["shaping/advantage_change"]) == pytest.approx((1 / 3, 4.5 / 4))

    def test_k_eff_is_left_out_with_no_readable_answer(self, build):
        assert "shaping/k_eff" not in self.log(build, [])
        assert self.log(build, [], answer_extractor=str)["shaping/k_eff"] == pytest.approx(2)


def test_vane_with_real_tool_calls(model, tmp_path):
    calls = []

    def double(number: int) -> int:
        """Doubles a number.

        Args:
            number: The number.
        """
        calls.append(number)
        return 2 * number

    policy, tokenizer = tiny.tool_user(model)
    call = '<tool_call>\n{{"name": "double", "arguments": {{"number": {}}}}}\n</tool_call>'.format
    turns = iter([[call(21), "Answer: 7", call(20), "Answer: 40"], ["Answer: 42", "Answer: 40"]])
    settings = {"max_steps": 1, "per_device_train_batch_size": 4, "max_completion_length": 400, "log_rollouts": True}
    args = VANEConfig(**tiny.settings(tmp_path, vane_outcome="rsd", vane_embedding_model="policy", **settings))
    data = Dataset.from_dict({"prompt": [[{"role": "user", "content": "Double 21."}]], "answer": ["42"]})
    trainer = VANETrainer(policy, math_correctness_reward, args, data, None, tokenizer, tools=[double])
    tiny.script_turns(trainer, turns)
    trainer.train()
    rows = read_rollouts(tmp_path)
    assert calls == [21, 20]
    assert rows["outcome_novelty"].tolist() == pytest.approx([3**0.5] + [3**-0.5] * 3, abs=1e-3)
    assert rows["advantage"].idxmax() == 0
    assert not rows["completion"].str.contains("tool_response").any()
