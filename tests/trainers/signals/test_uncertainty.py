"""Each route to the token entropy, against one plain forward pass."""

import statistics

import pytest
import torch
from peft import LoraConfig
from trl import GRPOConfig, GRPOTrainer

from tests import tiny
from trl_shaping import EARSTrainer, ShapedGRPOTrainer
from trl_shaping.experiments.self_check.reference import plain_pass
from trl_shaping.methods import ShapingMethod

TEMPERATURE = 0.7
ARCHITECTURES = {
    "llama": {},
    "qwen2": {},
    "gemma2": {"final_logit_softcapping": 2.0},
    "granite": {"logits_scaling": 4.0},
    "cohere": {"logit_scale": 0.3},
}


class Probe(ShapingMethod):
    needs = ("uncertainty", "lengths")
    top_k = 7

    def shape_rewards(self, groups):
        self.groups = groups
        return groups.rewards


def measure(model, tmp_path, settings, **kwargs):
    """The signals of one batch, and a plain pass over each rollout."""
    probe, rollouts = Probe(), []

    def reward(prompts, completion_ids, **_):
        rollouts.extend(zip(prompts, completion_ids, strict=True))
        return [0.0] * len(prompts)

    args = GRPOConfig(**tiny.settings(tmp_path, **{"max_steps": 1, "temperature": TEMPERATURE} | settings))
    trainer = ShapedGRPOTrainer(model, reward, args, tiny.prompts(), methods=[probe], **kwargs)
    trainer.train()  # equal rewards leave the weights as they are
    encode = trainer.processing_class.encode
    return probe.groups, [plain_pass(trainer.model, encode(p), ids, TEMPERATURE, Probe.top_k) for p, ids in rollouts]


def assert_uncertainty(groups, expected):
    assert groups.uncertainty.flatten().tolist() == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("architecture", ["granite", "cohere"])  # test_vllm.py has the others
@pytest.mark.parametrize("fallback", [False, True])
def test_both_routes_see_the_logits_that_are_sampled_from(tmp_path, caplog, architecture, fallback):
    model = tiny.save_policy(tmp_path / "model", architecture, **ARCHITECTURES[architecture])
    lora = LoraConfig(target_modules="all-linear", init_lora_weights=False)
    settings = {"generation_kwargs": {"prefill_chunk_size": 2}} if fallback else {}
    groups, passes = measure(model, tmp_path, settings | {"gradient_accumulation_steps": 2}, peft_config=lora)
    assert_uncertainty(groups, [row["uncertainty"] for row in passes])
    assert ("one more pass" in caplog.text) == fallback


@pytest.mark.parametrize(
    "settings",
    [
        {"top_k": 3, "top_p": 0.8, "repetition_penalty": 1.5},
        {"mask_truncated_completions": True, "max_completion_length": 3},
        {"temperature": 1.0, "generation_kwargs": {"temperature": TEMPERATURE}},
        {"generation_kwargs": {"num_beams": 2}},
        {"generation_kwargs": {"guidance_scale": 1.5}},
        {"pad_to_multiple_of": 16},
    ],
    ids=str,
)
def test_only_the_temperature_changes_the_entropy(model, tmp_path, settings):
    groups, passes = measure(model, tmp_path, settings)
    assert_uncertainty(groups, [row["uncertainty"] for row in passes])


def test_padding_after_a_custom_stop_is_not_counted(model, tmp_path):
    groups, passes = measure(model, tmp_path, {"generation_kwargs": {"eos_token_id": list(range(17, 60))}})
    lengths = groups.lengths.flatten().tolist()
    assert any(length < len(row["entropies"]) for length, row in zip(lengths, passes, strict=True))
    assert_uncertainty(groups, [statistics.fmean(row["entropies"][:n]) for n, row in zip(lengths, passes, strict=True)])


def test_tokens_from_the_environment_are_not_counted(model, tmp_path):
    def rollout(prompts, trainer):
        output = tiny.scripted(["abcde", "fghij", "klmno"])(prompts, trainer)
        return output | {"env_mask": [[1, 0, 0, 1, 1, 1]] * len(prompts)}

    groups, passes = measure(model, tmp_path, {}, rollout_func=rollout)
    assert_uncertainty(groups, [statistics.fmean(row["entropies"][:1] + row["entropies"][3:]) for row in passes])
    assert (groups.lengths == 4).all()


def test_the_fallback_never_holds_the_logits_of_a_whole_batch(model, tmp_path, monkeypatch):
    widths, linear = [], torch.nn.functional.linear

    def recording(hidden, weight, bias=None):
        if len(weight) == len(tiny.tokenizer()) and hidden.dim() == 2:
            widths.append(len(hidden))
        return linear(hidden, weight, bias)

    monkeypatch.setattr(torch.nn.functional, "linear", recording)
    groups, passes = measure(model, tmp_path, {}, rollout_func=tiny.scripted([letter * 150 for letter in "abcd"]))
    assert_uncertainty(groups, [row["uncertainty"] for row in passes])
    assert max(widths) == 256 < groups.lengths.sum()


@pytest.mark.parametrize("lora", [False, True])
def test_ears_makes_as_many_forward_passes_as_stock_and_leaves_no_hook(model, tmp_path, lora):
    def passes(trainer_class):
        args, calls = GRPOConfig(**tiny.settings(tmp_path, max_steps=1)), []
        trainer = trainer_class(
            model, tiny.token_reward, args, tiny.prompts(), peft_config=LoraConfig() if lora else None
        )
        trainer.model.get_input_embeddings().register_forward_hook(lambda *_: calls.append(1))
        trainer.train()
        return len(calls), sum(len(module._forward_hooks) for module in trainer.model.modules())

    calls, hooks = passes(GRPOTrainer)
    assert passes(EARSTrainer) == (calls + 3, hooks)  # two check the packing, and one looks for randomness
