"""The advantages that reach the loss, against a plain recomputation and against stock TRL."""

import math

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM
from trl import GRPOTrainer

from tests import tiny
from tests.watching import assert_trained_on, groups_of, watch
from trl_shaping import EARSConfig, EARSTrainer, ShapedGRPOConfig, ShapedGRPOTrainer, VANEConfig, VANETrainer
from trl_shaping.experiments.self_check import reference
from trl_shaping.methods import EARS, VANE, ShapingMethod
from trl_shaping.rewards import (
    VANEReward,
    completion_texts,
    math_correctness_reward,
    set_correctness_reward,
    think_answer_format_reward,
)

LORA = {"r": 4, "target_modules": "all-linear", "init_lora_weights": False}


def train(trainer):
    records = watch(trainer)
    trainer.train()
    return records


def scripted_step(build, trainer_class, texts, gold, rewards, settings=None, prompt="q", **kwargs):
    """One step on groups of four written in advance. Gives the advantages, in the order of `texts`, and the log."""
    count = len(texts) // 4
    trainer = build(
        trainer_class,
        rewards=rewards,
        settings={"max_steps": 1, "per_device_train_batch_size": len(texts)} | (settings or {}),
        train_dataset=Dataset.from_dict({"prompt": [prompt] * count, "answer": [gold] * count}),
        rollout_func=tiny.scripted(texts),
        **kwargs,
    )
    records = train(trainer)
    logged = list(trainer._logs["advantages"])
    assert sorted(logged) == sorted(record["advantage"] for record in records)
    return logged, trainer.state.log_history[0]


def blocks(*answers):
    return [f"<think>{'so ' * i}</think><answer>{answer}</answer>" for i, answer in enumerate(answers)]


class TestAgainstStock:
    @pytest.mark.parametrize(
        "settings",
        [
            {},
            {"beta": 0.04, "gradient_accumulation_steps": 2, "num_iterations": 2, "scale_rewards": "batch"},
            {"multi_objective_aggregation": "normalize_then_sum"},
        ],
    )
    @pytest.mark.parametrize("skips", [False, True])
    def test_no_method_gives_the_same_weights_and_logs(self, build, settings, skips):
        settings = settings | {"adam_epsilon": 1e-3}  # or Adam turns rounding in a gradient of 0 into a full step
        stock = build(GRPOTrainer, settings=settings)
        start = stock.model.lm_head.weight.clone()
        stock.train()
        ours = build(ShapedGRPOTrainer, ShapedGRPOConfig, settings=settings | {"skip_zero_advantage": skips})
        ours.train()
        assert (ours.model.lm_head.weight - start).abs().max() > 1e-3
        # Fewer rows in a product change its rounding on some CPUs, so only TRL's own path is equal bit for bit.
        torch.testing.assert_close(ours.model.state_dict(), stock.model.state_dict(), rtol=0, atol=1e-5 * skips)
        assert stock.state.log_history[0].keys() <= ours.state.log_history[0].keys()

    @pytest.mark.parametrize(
        ("method", "scale"),
        [
            (EARS(decay=math.inf, unbiased_std=True), "group"),
            (EARS(alpha=0), "none"),
            (VANE(intensity=0), "group"),
            (VANE(intensity=0), "batch"),
            (VANE(intensity=0), "none"),
        ],
    )
    def test_a_method_that_is_turned_off_gives_the_same_advantages(self, build, method, scale):
        rewards = [tiny.token_reward, lambda completion_ids, **_: [len(ids) % 2 or None for ids in completion_ids]]
        shared = {"rewards": rewards, "settings": {"scale_rewards": scale, "reward_weights": [1.0, 0.3]}}
        stock, ours = train(build(GRPOTrainer, **shared)), train(build(ShapedGRPOTrainer, methods=[method], **shared))
        assert [record["completion"] for record in ours] == [record["completion"] for record in stock]
        assert [r["advantage"] for r in ours] == pytest.approx([r["advantage"] for r in stock], abs=1e-5)


class TestAgainstRecomputation:
    @pytest.mark.parametrize("lora", [False, True])
    def test_ears_over_its_schedule_and_in_evaluation(self, build, lora):
        settings = {"max_steps": 4, "temperature": 0.7, "top_k": 5, "gradient_accumulation_steps": 2}
        settings |= {"eval_strategy": "steps", "eval_steps": 1, "per_device_eval_batch_size": 4}
        peft_config = LoraConfig(**LORA) if lora else None
        trainer = build(
            EARSTrainer, EARSConfig, settings=settings, eval_dataset=tiny.prompts(2), peft_config=peft_config
        )
        records = train(trainer)
        assert {record["training"] for record in records} == {True, False}
        assert_trained_on(records, 4, total_steps=4)
        history = trainer.state.log_history
        assert [log["ears/alpha"] for log in history if "ears/alpha" in log] == [0.5, 0.25, 0, 0]
        assert [log["eval_ears/alpha"] for log in history if "eval_loss" in log] == [0.25, 0, 0, 0]
        first_step = [record["uncertainty"] for record in records if record["step"] == 0]
        assert history[0]["ears/uncertainty"] == pytest.approx(sum(first_step) / 16, abs=1e-4)

    @pytest.mark.parametrize(
        "options", [{}, {"outcome": "rsd", "balance": 0.3}, {"errors": "ignore"}, {"errors": "reward", "intensity": 1}]
    )
    def test_vane_with_sentence_transformers(self, build, embedder, options):
        settings = {f"vane_{name}": value for name, value in (options | {"embedding_model": embedder}).items()}
        trainer = build(VANETrainer, VANEConfig, settings=settings, answer_extractor=tiny.parity_answer)
        assert_trained_on(train(trainer), 4, embedder=embedder, **options)

    @pytest.mark.parametrize("lora", [False, True])
    def test_vane_with_the_policy(self, build, lora):
        settings = {"vane_embedding_model": "policy", "answer_extractor": "tests.tiny.parity_answer"}
        trainer = build(VANETrainer, VANEConfig, settings=settings, peft_config=LoraConfig(**LORA) if lora else None)
        assert_trained_on(train(trainer), 4, embedder="policy")

    def test_ears_and_vane_combine(self, build, embedder):
        trainer = build(EARSTrainer, methods=[VANE(embedding_model=embedder)], answer_extractor=tiny.parity_answer)
        assert_trained_on(train(trainer), 4, embedder=embedder, total_steps=3)

    def test_the_schedule_follows_epochs_when_there_is_no_step_limit(self, build):
        trainer = build(EARSTrainer, settings={"max_steps": -1, "num_train_epochs": 1}, train_dataset=tiny.prompts(8))
        assert_trained_on(train(trainer), 4, total_steps=4)

    def test_a_group_of_one_in_evaluation_gets_zero(self, build, embedder):
        settings = {"num_generations_eval": 1, "per_device_eval_batch_size": 3}
        methods = [VANE(embedding_model=embedder, errors="reward")]
        trainer = build(EARSTrainer, settings=settings, methods=methods, eval_dataset=tiny.prompts(5))
        records = watch(trainer)
        assert trainer.evaluate()["eval_shaping/max_advantage"] == 0
        assert [record["advantage"] for record in records] == [0] * 5


class TestLogs:
    def test_worked_option_set_group(self, build):
        texts = blocks("A, C", "CA", "A", "B") + blocks("B", "B", "D", "?")
        advantages, log = scripted_step(
            build, ShapedGRPOTrainer, texts, "A, C", set_correctness_reward, methods=[VANE(balance=1)]
        )
        # Rewards 1, 1, -0.5, -1 with SSS 1/2, 1/2, 3/4, 3/4. The second group is all wrong.
        assert advantages == pytest.approx([*reference.grpo([2, 2, -2, -2.5]), 0, 0, 0, 0], abs=1e-6)
        shares = (8.5 / 17, 3.75 / 17, 4.75 / 17)
        expected = {
            "reward": -3.5 / 8,
            "shaping/reward": -4.5 / 8,
            "frac_reward_zero_std": 0.5,
            "shaping/coverage": 3 / 8,
            "shaping/unreadable_answers": 1 / 8,
            "shaping/k_eff": math.exp(-sum(share * math.log(share) for share in shares)),
            "shaping/inverted_groups": 0,
            "shaping/max_advantage": -advantages[3],
            "vane/outcome_novelty": 0.625,
            "vane/novelty": 0.625,
        }
        assert {name: log[name] for name in expected} == pytest.approx(expected)

    def test_respelling_a_number_earns_no_novelty(self, build):
        texts = blocks("1/2", "0.5", r"\boxed{\sqrt{1/4}}", "3")
        _, log = scripted_step(build, ShapedGRPOTrainer, texts, 0.5, math_correctness_reward, methods=[VANE(balance=1)])
        assert (log["vane/outcome_novelty"], log["math/grader_failures"]) == ((3 * 0.25 + 0.75) / 4, 0)
        assert "shaping/coverage" not in log

    def test_an_inverted_group_is_counted(self, build):
        texts = blocks("A", "B", "B", "B")
        method = VANE(balance=0, embedding_model=lambda texts: torch.eye(2)[[int("so so so" in t) for t in texts]])
        advantages, log = scripted_step(build, ShapedGRPOTrainer, texts, "A", set_correctness_reward, methods=[method])
        assert advantages[1] > advantages[0]
        assert log["shaping/inverted_groups"] == 1
        assert log["vane/semantic_novelty"] == pytest.approx(math.sqrt(3) / 2, abs=1e-3)

    def test_the_zero_std_share_is_that_of_the_shaped_rewards(self, build):
        method = VANE(balance=1, errors="reward")
        texts = blocks("B", "B", "B", "D")
        advantages, log = scripted_step(build, ShapedGRPOTrainer, texts, "A", set_correctness_reward, methods=[method])
        assert (log["frac_reward_zero_std"], advantages[3] > 0) == (0, True)

    def test_rewards_with_one_name_are_logged_apart(self, build):
        def constant(value, name):
            def reward(completions, **kwargs):
                return [value] * len(completions)

            reward.__name__ = name
            return reward

        rewards = [constant(1.0, "same"), constant(2.0, "same"), constant(3.0, "same_2")]
        (trainer := build(ShapedGRPOTrainer, rewards=rewards, settings={"max_steps": 1})).train()
        log = trainer.state.log_history[0]
        assert [log[f"rewards/{name}/mean"] for name in ("same", "same_3", "same_2")] == [1, 2, 3]

    def test_the_completions_table_and_the_largest_advantage(self, build, tmp_path):
        trainer = build(EARSTrainer, settings={"log_completions": True, "logging_steps": 3})
        records = train(trainer)
        table = Dataset.from_parquet(str(tmp_path / "completions/completions_00003.parquet"))
        assert sorted(table["advantage"]) == sorted(record["advantage"] for record in records[-8:])
        assert trainer.state.log_history[0]["shaping/max_advantage"] == max(abs(r["advantage"]) for r in records)

    def test_an_evaluation_batch_larger_than_the_table(self, build):
        trainer = build(EARSTrainer, settings={"per_device_eval_batch_size": 12}, eval_dataset=tiny.prompts(3))
        records = watch(trainer)
        trainer.evaluate()
        assert list(trainer._logs["advantages"]) == [record["advantage"] for record in records[-8:]]


class TestExactText:
    def test_special_tokens_are_judged_as_written(self, build):
        texts = [*blocks("A", "B"), "<answer>A</answer>", "<think>so</think><answer>A</answer><unk>"]
        rewards = [set_correctness_reward, think_answer_format_reward]
        advantages, _ = scripted_step(build, ShapedGRPOTrainer, texts, "A", rewards)
        assert advantages == pytest.approx(reference.grpo([2, 0, 0, 0]), abs=1e-5)

    def test_a_think_tag_from_the_chat_template_counts(self, build):
        texts = ["so</think><answer>A</answer>", "or <answer>A</answer>", *blocks("A", "B")]
        rewards = [set_correctness_reward, think_answer_format_reward]
        settings = {"chat_template_kwargs": {"open_think": True}}
        prompt = [{"role": "user", "content": "q"}]
        advantages, _ = scripted_step(build, ShapedGRPOTrainer, texts, "A", rewards, settings, prompt)
        assert advantages == pytest.approx(reference.grpo([2, -2, 0, -2]), abs=1e-5)

    def test_a_response_template_hides_nothing(self, build):
        tokenizer = tiny.tokenizer()
        tokenizer.response_template = {
            "defaults": {"role": "assistant"},
            "start_anchor": "\n",
            "fields": {"reasoning_content": {"open": "<think>", "close": "</think>"}, "content": {"close": "<end>"}},
        }
        seen = {}

        def reward(prompts, completions, **kwargs):
            seen.update(parsed=completions, texts=completion_texts(prompts, completions, **kwargs))
            return think_answer_format_reward(prompts, completions, **kwargs)

        texts = [*blocks("A", "B"), "<answer>A</answer><think>so</think>", "<think>a</think>" + blocks("A")[0]]
        prompt = [{"role": "user", "content": "q"}]
        advantages, _ = scripted_step(
            build, ShapedGRPOTrainer, texts, "A", reward, prompt=prompt, processing_class=tokenizer
        )
        assert "<think>" not in seen["parsed"][1][0]["content"]
        assert seen["texts"] == texts
        assert advantages == pytest.approx(reference.grpo([1, 1, -1, -1]), abs=1e-5)

    def test_a_wrapper_that_edits_completions_is_obeyed(self, build):
        def edited(prompts, completions, **kwargs):
            return set_correctness_reward(prompts, ["<answer>A</answer>"] * len(completions), **kwargs)

        _, log = scripted_step(build, ShapedGRPOTrainer, blocks("B", "B", "C", "D"), "A", edited)
        assert log["reward"] == 1


class TestEmbeddingOnlyWhatIsShaped:
    @pytest.mark.parametrize(("errors", "embedded"), [("penalize", 4), ("reward", 8)])
    def test_groups_of_equal_rewards_are_skipped(self, build, errors, embedded):
        seen = []
        method = VANE(errors=errors, embedding_model=lambda texts: seen.extend(texts) or torch.ones(len(texts), 2))
        texts = blocks("B", "C", "D", "D") + blocks("A", "B", "C", "D")
        scripted_step(build, ShapedGRPOTrainer, texts, "A", set_correctness_reward, methods=[method])
        assert seen == list(dict.fromkeys(texts[-embedded:]))

    def test_a_group_that_an_earlier_method_spreads_is_embedded(self, build):
        seen = []
        methods = [Shorter(), VANE(embedding_model=lambda texts: seen.extend(texts) or torch.ones(len(texts), 2))]
        texts = blocks("B", "C", "D", "D")
        scripted_step(build, ShapedGRPOTrainer, texts, "A", set_correctness_reward, methods=methods)
        assert seen == texts

    def test_balance_one_loads_no_model(self, build):
        trainer = build(VANETrainer, VANEConfig, settings={"vane_balance": 1, "vane_embedding_model": "/no/such/model"})
        assert any(record["advantage"] for record in train(trainer))


class Shorter(ShapingMethod):
    needs = ("lengths",)

    def shape_rewards(self, groups):
        return groups.rewards - 0.1 * groups.lengths


class TestYourOwn:
    def test_a_method(self, build):
        for group in groups_of(train(build(ShapedGRPOTrainer, methods=[Shorter()]))):
            rewards = [(tiny.score(record["completion"]), len(record["completion"])) for record in group]
            expected = reference.grpo([None if score is None else score - 0.1 * length for score, length in rewards])
            assert [record["advantage"] for record in group] == pytest.approx(expected, abs=1e-4)

    def test_a_subclass_with_its_own_hooks(self, build):
        class Mine(ShapedGRPOTrainer):
            def shape_rewards(self, groups):
                return super().shape_rewards(groups).mul_(2)

            def compute_advantages(self, groups):
                return groups.rewards + 1

        for record in train(build(Mine)):
            score = tiny.score(record["completion"])
            assert record["advantage"] == (0 if score is None else 2 * score + 1)

    @pytest.mark.parametrize(
        ("result", "message"), [(lambda r: r / 0, "NaN or infinity"), (lambda r: r.flatten(), r"shaped \[2, 4\]")]
    )
    def test_a_bad_result_stops_the_run(self, build, result, message):
        class Broken(ShapingMethod):
            def compute_advantages(self, groups):
                return result(groups.rewards)

        with pytest.raises(ValueError, match=f"Broken.compute_advantages .*{message}"):
            build(ShapedGRPOTrainer, methods=[Broken()]).train()


class TestDropIn:
    def test_a_checkpoint_resumes_on_the_same_schedule(self, build, tmp_path):
        settings = {"max_steps": 6, "save_strategy": "steps", "save_steps": 2}
        whole = build(EARSTrainer, EARSConfig, settings=settings)
        whole.train()
        resumed = build(EARSTrainer, EARSConfig, settings=settings)
        resumed.train(resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
        torch.testing.assert_close(resumed.model.state_dict(), whole.model.state_dict())
        saved = AutoModelForCausalLM.from_pretrained(tmp_path / "checkpoint-6")
        torch.testing.assert_close(saved.state_dict(), resumed.model.state_dict())

    def test_bf16_mixed_precision_trains(self, build):
        trainer = build(EARSTrainer, settings={"bf16": True}, methods=[VANE(outcome="rsd", embedding_model="policy")])
        trainer.train()
        assert all(0 < log["grad_norm"] < math.inf for log in trainer.state.log_history[:-1])


class TestRefusals:
    @pytest.mark.parametrize(
        ("settings", "kwargs", "message"),
        [
            ({"scale_rewards": "batch"}, {}, 'scale_rewards="batch" has no meaning with EARS'),
            ({"multi_objective_aggregation": "normalize_then_sum"}, {}, "multi_objective_aggregation"),
            ({}, {"methods": [EARS()]}, "each compute advantages"),
            ({}, {"methods": [object]}, "not a ShapingMethod"),
            ({}, {"methods": [None]}, "A method is a name"),
            ({}, {"methods": VANE()}, "must be a list"),
            ({}, {"methods": [ShapingMethod()]}, "defines neither"),
            ({}, {"methods": [type("Typo", (Shorter,), {"needs": ["length"]})()]}, "Did you mean 'lengths'"),
            ({}, {"methods": [VANE()], "reward_funcs": VANEReward(tiny.token_reward)}, "twice"),
            ({"answer_extractor": "maths"}, {}, "Did you mean 'math'"),
            ({"ears_top_k": 1}, {}, "top_k"),
            ({"ears_decay": -1}, {}, "decay"),
            ({"ears_max_advantage": 0}, {}, "max_advantage"),
        ],
    )
    def test_before_the_model_loads(self, tmp_path, settings, kwargs, message):
        with pytest.raises(ValueError, match=message):
            EARSTrainer("/no/such/model", args=EARSConfig(**tiny.settings(tmp_path, **settings)), **kwargs)

    def test_an_infinite_reward_names_its_function(self, build):
        def overflowing(completions, **kwargs):
            return [math.inf] * len(completions)

        with pytest.raises(ValueError, match="'overflowing' returned an infinite reward"):
            build(EARSTrainer, rewards=[tiny.token_reward, overflowing]).train()

    def test_settings_of_a_method_that_does_not_run_are_warned_of(self, build):
        with pytest.warns(UserWarning, match="VANE is not among the methods: vane_balance"):
            build(EARSTrainer, VANEConfig, settings={"vane_balance": 1})
