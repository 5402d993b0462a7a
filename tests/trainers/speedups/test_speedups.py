"""Packing and skipping against stock TRL's update. These count work, and scripts/benchmark.py has the times."""

import inspect
import random
from functools import wraps

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, set_seed
from trl import GRPOConfig, GRPOTrainer

from tests import stand_in_flash, tiny
from tests.same_update import BOTH, SETTINGS, long_prompts, some_equal, spy, trained
from tests.watching import assert_trained_on, watch
from trl_shaping import EARSConfig, EARSTrainer, ShapedGRPOConfig, ShapedGRPOTrainer, VANEConfig, VANETrainer
from trl_shaping.answers.math import grader as math_grader
from trl_shaping.answers.math import verdicts as math_verdicts
from trl_shaping.methods import EARS, VANE, Groups
from trl_shaping.rewards import math_correctness_reward
from trl_shaping.trainers.signals.recorders import EntropyRecorder, StateRecorder
from trl_shaping.trainers.speedups import speedups
from trl_shaping.trainers.speedups.conditions import against_packing

LOSS_TYPES = ["grpo", "dapo", "bnpo", "dr_grpo", "cispo", "sapo", "luspo", "vespo"]


@pytest.mark.parametrize("loss_type", LOSS_TYPES)
def test_each_loss_with_accumulation_and_reused_rollouts(compare, loss_type):
    ours, stock = compare({"loss_type": loss_type, "num_iterations": 2, "max_steps": 2})
    assert (ours["tokens"] < stock["tokens"] / 2, ours["packed"] > 3) == (True, True)
    assert ours["logs"][0]["shaping/skipped_rollouts"] > 0
    assert [log["loss"] for log in ours["logs"]] == pytest.approx([log["loss"] for log in stock["logs"]], abs=1e-4)


@pytest.mark.parametrize(
    "settings",
    [
        {"beta": 0.04},
        {"steps_per_generation": 4, "max_steps": 3},
        {"mask_truncated_completions": True, "pad_to_multiple_of": 8},
        {"importance_sampling_level": "sequence", "loss_type": "grpo", "off_policy_mask_threshold": 0.0},
        {"entropy_coef": 0.05},
        {"model_init_kwargs": {"attn_implementation": "eager"}, "activation_checkpointing": False},
    ],
    ids=str,
)
@pytest.mark.parametrize("lora", [False, True])
def test_other_settings(compare, settings, lora):
    peft_config = LoraConfig(target_modules="all-linear", init_lora_weights=False) if lora else None
    ours, stock = compare(settings, peft_config=peft_config)
    assert ours["tokens"] < 0.8 * stock["tokens"]


SMALL_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
ARCHITECTURES = {
    name: {}
    for name in ["gemma", "gpt2", "gpt_neox", "granite", "mixtral", "olmo2", "phi3", "qwen2", "qwen3", "smollm3"]
}
ARCHITECTURES |= {"cohere": {"logit_scale": 0.5}, "qwen3_moe": SMALL_EXPERTS, "mistral": {"sliding_window": 4}}
ARCHITECTURES |= {"gemma2": {"sliding_window": 4}, "gemma3_text": {"sliding_window": 4}}
ARCHITECTURES |= {"gemma4_text": tiny.GEMMA_4}
ARCHITECTURES |= {"gpt_oss": {"sliding_window": 4, "num_local_experts": 4, "num_experts_per_tok": 2}}


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_each_architecture_is_packed(compare, tmp_path, architecture):
    policy = tiny.save_policy(tmp_path / "model", architecture, **ARCHITECTURES[architecture])
    settings = {"max_steps": 1, "temperature": 5.0, "disable_dropout": True, "router_aux_loss_coef": 0.0}
    ours, stock = compare(settings, {"skip_zero_advantage": False, "share_prompts": True}, policy)
    assert sum(ours["trained_on"]) < 0.5 * sum(stock["trained_on"])


@pytest.mark.parametrize("window", [None, 5, 300])
@pytest.mark.parametrize("kernel", ["sdpa", "eager", "flash_attention_2"])
def test_each_kernel_on_rollouts_of_very_different_lengths(compare, tmp_path, monkeypatch, kernel, window):
    stand_in_flash.install(monkeypatch)
    folder = tiny.save_policy(tmp_path / "model", "mistral", sliding_window=window, num_key_value_heads=1)
    policy = AutoModelForCausalLM.from_pretrained(folder)
    policy.config._attn_implementation = kernel
    texts = ["".join(random.Random(size).choices("abcxyz", k=size)) for size in (0, 700, 3, 40, 41, 330, 20, 150)]
    ours, stock = compare(
        {"max_steps": 1, "max_completion_length": 800}, policy=policy, rollout_func=tiny.scripted(texts)
    )
    assert sum(ours["trained_on"]) < 0.5 * sum(stock["trained_on"])


def test_bfloat16_passes_the_check(build, caplog):
    trainer = build(ShapedGRPOTrainer, settings={"max_steps": 1, "bf16": True}, train_dataset=long_prompts())
    trainer.train()
    assert (trainer._speedups.route, "is not used" in caplog.text) == ("rectangles", False)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda q, k, cu_seqlens_q, cu_seqlens_k: q.flip(0), "packed log-probs differ from plain ones by"),
        (lambda *_: 1 / 0, "a packed pass fails with ZeroDivisionError"),
    ],
    ids=["wrong", "crash"],
)
def test_a_kernel_that_fails_the_check_gets_trls_batches(compare, model, monkeypatch, caplog, fault, message):
    @wraps(stand_in_flash.flash_attn_varlen_func)
    def only_for_squares(q, k, v, cu_seqlens_q, cu_seqlens_k, **options):
        is_fine = len(q) == len(k) or options["max_seqlen_q"] == 1
        q = q if is_fine else fault(q, k, cu_seqlens_q, cu_seqlens_k)
        return stand_in_flash.flash_attn_varlen_func(q, k, v, cu_seqlens_q, cu_seqlens_k, **options)

    stand_in_flash.install(monkeypatch, only_for_squares)
    policy = AutoModelForCausalLM.from_pretrained(model)
    policy.config._attn_implementation = "flash_attention_2"
    with spy(speedups, "shared_prefill") as prefill:
        ours, _ = compare(policy=policy)
    assert prefill.call_count == 1  # in the first generation, which comes before the check
    assert (caplog.text.count(message), ours["packed"]) == (1, 1)
    assert ours["logs"][0]["shaping/skipped_rollouts"] > 0


@pytest.mark.parametrize(
    ("architecture", "changes", "settings", "message"),
    [
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, {}, "recurrent layers"),
        (
            "opt",
            {"word_embed_proj_dim": 32, "ffn_dim": 32, "dropout": 0.0},
            {"disable_dropout": True},
            "packed log-probs differ",
        ),
        (
            "llama",
            {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}},
            {},
            "dynamic rotary",
        ),
        ("llama", {"attention_dropout": 0.1}, {}, "skip_zero_advantage is not used, because dropout"),
        ("llama", {}, {"top_entropy_quantile": 0.5}, "share_prompts is not used, because top_entropy_quantile"),
        (
            "starcoder2",
            {"residual_dropout": 0.1},
            {"disable_dropout": True},
            "share_prompts is not used, because dropout",
        ),
        (
            "phimoe",
            {"input_jitter_noise": 0.1},
            {"router_aux_loss_coef": 0.0},
            "share_prompts is not used, because dropout",
        ),
        ("llama", {}, {"beta": 0.04}, "skip_zero_advantage is not used, because the KL term"),
    ],
)
def test_where_one_is_not_exact_it_says_so_once(compare, tmp_path, caplog, architecture, changes, settings, message):
    compare(settings, policy=tiny.save_policy(tmp_path / "model", architecture, **changes))
    assert caplog.text.count(message) == 1


@pytest.mark.parametrize("coefficient", [0.01, 0.0])
def test_a_mixture_of_experts_is_told_how_to_get_them(compare, tmp_path, caplog, coefficient):
    ours, _ = compare({"router_aux_loss_coef": coefficient}, policy=tiny.save_policy(tmp_path / "model", "mixtral"))
    is_told = "Setting router_aux_loss_coef=0 turns the speed-ups on" in caplog.text
    assert (is_told, ours["packed"] > 1) == (coefficient > 0, coefficient == 0)


def test_flex_attention_is_not_packed(model):
    policy = AutoModelForCausalLM.from_pretrained(model, attn_implementation="flex_attention")
    assert "compiled again" in against_packing(policy, policy)


def test_with_vllm(compare, model, vllm):
    ours, stock = compare(vllm(model, "colocate"))
    assert ours["tokens"] < stock["tokens"] / 2


def test_sampling_masks_are_packed_too(build):
    trainer = build(ShapedGRPOTrainer, settings={"max_steps": 1})
    if "sampling_mask" not in inspect.signature(GRPOTrainer._get_per_token_logps_and_entropies).parameters:
        pytest.skip("this TRL has no sampling masks")
    trainer.train()
    ids, mask = torch.tensor([[9, 8, 20, 21], [9, 8, 22, 0]]), torch.tensor([[1, 1, 1, 1], [1, 1, 1, 0]])
    support = torch.tensor([[[20, 30, -1], [31, 21, 32]], [[22, 20, 33], [-1, -1, -1]]])
    ours, stock = (
        kind._get_per_token_logps_and_entropies(trainer, trainer.model, ids, mask, 2, sampling_mask=support)[0]
        for kind in (ShapedGRPOTrainer, GRPOTrainer)
    )
    torch.testing.assert_close(ours, stock)


@pytest.mark.parametrize(
    ("settings", "skips", "packs"),
    [
        ({}, True, True),
        ({"share_prompts": False}, True, False),
        ({"skip_zero_advantage": False}, False, False),
        ({"skip_zero_advantage": False, "share_prompts": True}, False, True),
    ],
)
def test_the_two_flags(compare, settings, skips, packs):
    ours, _ = compare({"max_steps": 1}, settings)
    assert ("shaping/skipped_rollouts" in ours["logs"][0], ours["packed"] > 0) == (skips, packs)


def test_the_optimiser_steps_when_every_rollout_is_skipped(compare):
    def only_at_first(completion_ids, trainer_state, **kwargs):
        return [float(sum(ids) % 2 * (trainer_state.global_step == 0)) for ids in completion_ids]

    ours, _ = compare({"optim": "adamw_torch", "adam_epsilon": 1e-2, "weight_decay": 0.5}, reward=only_at_first)
    assert (ours["logs"][1]["shaping/skipped_rollouts"], "shaping/live_entropy" in ours["logs"][1]) == (1, False)
    assert ours["passes"][1] == 1  # of two micro-batches


class TestMetrics:
    @pytest.mark.parametrize(
        "settings", [{}, {"steps_per_generation": 4, "learning_rate": 1e-3}, {"temperature": 0.7, "top_k": 5}]
    )
    def test_entropy_is_stock_trls(self, compare, settings):
        ours, stock = compare(settings)
        assert ours["logs"][0]["shaping/skipped_rollouts"] > 0
        assert ours["logs"][0]["entropy"] == pytest.approx(stock["logs"][0]["entropy"], abs=1e-5)
        assert ours["logs"][1]["entropy"] == pytest.approx(stock["logs"][1]["entropy"], abs=0.01)

    @pytest.mark.parametrize("beta", [0.0, 0.04])
    @pytest.mark.parametrize("loss_type", ["dapo", "bnpo"], ids=["rebalanced", "in TRL's micro-batches"])
    def test_masked_rollouts_do_not_dilute_the_means(self, compare, model, tmp_path, beta, loss_type):
        """With one micro-batch a step, TRL's values are the true means over tokens."""
        settings = {"mask_truncated_completions": True, "max_completion_length": 16, "num_iterations": 2, "beta": beta}
        settings |= {"loss_type": loss_type, "per_device_train_batch_size": 4, "gradient_accumulation_steps": 8}
        settings |= {"learning_rate": 0.2, "pad_to_multiple_of": 2}  # TRL misreads a micro-batch of one column
        ours, stock = compare(settings)
        assert stock["logs"][0]["completions/clipped_ratio"] > 0.3
        if beta == 0:  # skipping is on
            assert ours["logs"][0]["entropy"] == pytest.approx(stock["logs"][0]["entropy"], rel=1e-4)
        assert (ours["rebalanced"] > 0) == (loss_type == "dapo")
        if ours["rebalanced"]:
            settings |= {"per_device_train_batch_size": 32, "gradient_accumulation_steps": 1}
            stock = trained(
                GRPOTrainer, model, some_equal, GRPOConfig(**tiny.settings(tmp_path, **SETTINGS | settings))
            )
        assert stock["logs"][1]["clip_ratio/low_mean"] > 0.01
        for name in ["clip_ratio/low_mean", "clip_ratio/high_mean", *["kl", "entropy"] * (beta > 0)]:
            assert ours["logs"][1][name] == pytest.approx(stock["logs"][1][name], rel=1e-3)

    def test_with_vllm_it_is_estimated_from_all_sampled_tokens(self, compare, model, vllm):
        ours, stock = compare(vllm(model, "colocate") | {"max_steps": 1, "per_device_train_batch_size": 32})
        assert ours["logs"][0]["entropy"] == pytest.approx(stock["logs"][0]["entropy"], abs=0.15)  # 500 tokens

    def test_where_it_is_unknown_only_ours_is_logged(self, build, model, vllm):
        settings = {
            "max_steps": 1,
            "top_p": 0.9,
            "vllm_importance_sampling_correction": False,
            **vllm(model, "colocate"),
        }
        trainer = build(ShapedGRPOTrainer, rewards=some_equal, settings=settings, train_dataset=long_prompts())
        records = watch(trainer, top_k=1000)
        trainer.train()
        counted = [entropy for record in records if record["advantage"] for entropy in record["entropies"]]
        log = trainer.state.log_history[0]
        assert 0 < log["shaping/skipped_rollouts"] == sum(not record["advantage"] for record in records) / 8
        assert log["shaping/live_entropy"] == pytest.approx(sum(counted) / len(counted), abs=1e-4)
        assert "entropy" not in log

    @pytest.mark.parametrize("mode", ["sequence_mask", "token_truncate"])
    def test_skipped_rollouts_do_not_dilute_the_gap_to_vllm(self, model, vllm, tmp_path, mode):
        """Both groups have the same prompt and rollouts, so the live one has the figures of the whole batch."""

        def rollout(prompts, trainer):
            made = tiny.scripted(["ab", "cde", "f", "ghij"])(prompts, trainer)
            return made | {"logprobs": [[-4.0 - i % 3 for i in ids] for ids in made["completion_ids"]]}

        def logged(trainer_class):
            settings = {
                "max_steps": 1,
                "vllm_importance_sampling_mode": mode,
                "loss_type": "vespo" if "token" in mode else "dapo",
            }
            args = GRPOConfig(**tiny.settings(tmp_path, **settings, **vllm(model, "colocate")))
            data = Dataset.from_dict({"prompt": ["q", "q"]})
            trainer = trainer_class(model, lambda **_: [0.0, 1.0] * 2 + [0.0] * 4, args, data, rollout_func=rollout)
            trainer.train()
            return {key: value for key, value in trainer.state.log_history[0].items() if key.startswith("sampling/")}

        stock = logged(GRPOTrainer)
        assert stock["sampling/sampling_logp_difference/mean"] > 0.5
        assert logged(ShapedGRPOTrainer) == pytest.approx(stock, rel=1e-3)


@pytest.mark.parametrize("trainer_class", [ShapedGRPOTrainer, EARSTrainer, type("Mine", (VANETrainer,), {})])
def test_our_own_classes_and_plain_subclasses_get_every_speed_up(model, tmp_path, trainer_class):
    args = VANEConfig(**tiny.settings(tmp_path, **SETTINGS, vane_balance=1))
    ours = trained(trainer_class, model, some_equal, args)
    assert (ours["logs"][0]["shaping/skipped_rollouts"] > 0, ours["packed"] > 1, ours["rebalanced"]) == (True, True, 2)


def test_a_rollout_func_that_runs_the_policy_gets_real_logprobs(build):
    seen = []

    def rollout(prompts, trainer):
        ids = torch.tensor([[10, 11, 12]])
        seen.append(trainer._get_per_token_logps_and_entropies(trainer.model, ids, ids > 0, 2, batch_size=1)[0])
        return tiny.scripted(["ab", "cd", "ef"])(prompts, trainer)

    build(ShapedGRPOTrainer, settings={"max_steps": 1, "num_iterations": 2}, rollout_func=rollout).train()
    assert (seen[0] < 0).all()


def test_a_prompt_is_read_once_in_generation_and_in_each_pass(model, tmp_path):
    settings = tiny.settings(tmp_path, **SETTINGS | BOTH | {"max_steps": 1, "beta": 0.04, "max_completion_length": 4})
    trainer = ShapedGRPOTrainer(
        model, some_equal, ShapedGRPOConfig(**settings | {"activation_checkpointing": False}), long_prompts()
    )
    starts, decode = [], trainer.processing_class.decode
    for policy in (trainer.model, trainer.ref_model):
        policy.get_input_embeddings().register_forward_pre_hook(
            lambda _, ids: starts.append(decode(ids[0].flatten()).count("Qlong"))
        )
    trainer.train()
    prefill, *passes = [count for count in starts if count]
    prompts = trainer.args.generation_batch_size // trainer.args.num_generations
    assert (prefill, sum(passes)) == (prompts, 2 * prompts)  # the policy and the reference model read each once


class TestNoWastedShaping:
    def test_no_entropy_once_alpha_is_zero(self, build, monkeypatch):
        steps = []
        trainer = build(EARSTrainer, EARSConfig, settings={"max_steps": 4})
        record = EntropyRecorder._record
        monkeypatch.setattr(
            EntropyRecorder, "_record", lambda *a: steps.append(trainer.state.global_step) or record(*a)
        )
        records = watch(trainer)
        trainer.train()
        assert set(steps) == {0, 1}
        assert_trained_on(records, 4, total_steps=4)

    def test_a_subclass_of_ears_still_gets_it(self, build):
        class Curious(EARS):
            def shape_rewards(self, groups):
                groups.log("seen", groups.uncertainty)
                return groups.rewards

        (trainer := build(ShapedGRPOTrainer, settings={"max_steps": 1}, methods=[Curious(alpha=0)])).train()
        assert trainer.state.log_history[0]["seen"] > 0
        with pytest.raises(ValueError, match="needs each rollout's uncertainty"):
            EARS().compute_advantages(Groups(rewards=torch.eye(2)))

    @pytest.mark.parametrize("share", [False, True])
    def test_the_policys_embeddings_take_no_pass(self, model, tmp_path, share):
        settings = tiny.settings(tmp_path, max_steps=1, skip_zero_advantage=False, share_prompts=share)
        args, kwargs = VANEConfig(**settings, vane_embedding_model="policy"), {"answer_extractor": tiny.parity_answer}
        ours = trained(VANETrainer, model, tiny.token_reward, args, **kwargs)
        assert (
            ours["calls"] == trained(ShapedGRPOTrainer, model, tiny.token_reward, ShapedGRPOConfig(**settings))["calls"]
        )
        set_seed(0)
        records = watch(trainer := VANETrainer(model, tiny.token_reward, args, long_prompts(), **kwargs))
        trainer.train()
        assert_trained_on(records, 4, embedder="policy")

    def test_the_policys_embeddings_take_one_after_a_custom_stop(self, build, caplog):
        settings = {"max_steps": 1, "generation_kwargs": {"eos_token_id": list(range(17, 60))}}
        build(ShapedGRPOTrainer, settings=settings, methods=[VANE(embedding_model="policy", balance=0)]).train()
        assert "a pass of their own" in caplog.text

    def test_the_hooks_never_read_from_the_device(self, model):
        policy = AutoModelForCausalLM.from_pretrained(model)
        state, ids = torch.zeros(2, 1, 32, device="meta"), torch.zeros(2, 1, dtype=torch.long, device="meta")
        entropy, states = EntropyRecorder(policy, 5, 1.0), StateRecorder(policy, ids[0])
        for _ in range(3):  # a meta tensor has no values, so reading one raises
            states._before_head(policy, (state,))
            for recorder in (entropy, states):
                recorder._after_pass(policy, (), {"input_ids": ids}, type("Output", (), {"logits": state}))
        assert (len(entropy._likeliest), states._is_lost) == (3, False)

    def test_a_repeated_text_is_embedded_once(self, build):
        seen = []
        method = VANE(embedding_model=lambda texts: seen.append(texts) or torch.eye(len(texts)), balance=0)
        rollout = tiny.scripted(["a", "b", "a", "c"])
        build(ShapedGRPOTrainer, settings={"max_steps": 1}, methods=[method], rollout_func=rollout).train()
        assert seen == [["a", "b", "c"]]

    def test_each_gold_is_read_once_and_each_answer_graded_once(self, monkeypatch):
        golds, compared = [], []
        read, compare = math_verdicts.gold_math_answer, math_grader.MathGrader._compare
        monkeypatch.setattr(math_verdicts, "gold_math_answer", lambda gold: golds.append(gold) or read(gold))
        monkeypatch.setattr(math_grader.MathGrader, "_compare", lambda *a: compared.append(a[2]) or compare(*a))
        texts = ["So\nAnswer: 0.5", "Answer: 0.5", "Answer: 3", "Answer: 3"]
        assert math_correctness_reward(["q"] * 4, texts, answer=["1/2"] * 4) == [1, 1, 0, 0]
        assert (golds, compared) == (["1/2"], ["0.5", "3"])
