"""Whatever a user changes, the update stays that of stock TRL with the same change."""

import random
from functools import partial, wraps
from itertools import combinations

import pytest
import torch
from peft import LoraConfig
from transformers import TrainerCallback
from trl import GRPOTrainer

from tests import tiny
from tests.same_update import long_prompts, some_equal
from trl_shaping import ShapedGRPOTrainer


def after_the_first_step(action):
    def change(base):
        class Scheduled(base):
            def train(self):
                callback = type("Schedule", (TrainerCallback,), {"on_step_end": lambda *_, **__: action(self)})
                self.add_callback(callback)
                return super().train()

        return Scheduled

    return change


def skipped(run):
    return ["shaping/skipped_rollouts" in log for log in run["logs"]]


@pytest.mark.parametrize(
    ("name", "value", "still_skips", "still_packs"),
    [("loss_type", "bnpo", True, True), ("top_entropy_quantile", 0.3, False, False)],
)
def test_a_callback_changes_the_loss(compare, name, value, still_skips, still_packs):
    ours, stock = compare(change=after_the_first_step(lambda trainer: setattr(trainer, name, value)))
    assert (skipped(ours), ours["rebalanced"]) == ([True, still_skips], 1)
    assert (ours["trained_on"][-1] < stock["trained_on"][-1]) == still_packs


@pytest.mark.parametrize(("first", "then"), [(0.0, 0.5), (0.5, 0.0)])
def test_a_callback_schedules_the_kl_weight(compare, first, then):
    """With an adapter, the reference is the policy without it, so a run may start with no KL term."""
    adapter = LoraConfig(target_modules="all-linear", init_lora_weights=False)
    change = after_the_first_step(lambda trainer: setattr(trainer, "beta", then))
    ours, _ = compare({"beta": first}, change=change, peft_config=adapter)
    assert (skipped(ours), ours["rebalanced"]) == ([first == 0, then == 0], 2)


def test_a_callback_turns_dropout_on(compare):
    def add_dropout(trainer):
        trainer.model.model.layers[0].self_attn.attention_dropout = 0.3

    assert skipped(compare(change=after_the_first_step(add_dropout))[0]) == [True, False]


def centred(inputs):
    return inputs | {"advantages": inputs["advantages"] - inputs["advantages"].mean()}


CENTRING = {
    "_generate_and_score_completions": lambda method, self, rows: centred(method(self, rows) | {}),
    "_prepare_inputs": lambda method, self, batch: centred(method(self, batch)),
    "compute_loss": lambda method, self, model, inputs, **more: method(self, model, centred(inputs), **more),
    "_compute_loss": lambda method, self, model, inputs: method(self, model, centred(inputs)),
}


def centring(base, name):
    method = getattr(base, name)
    return wraps(method)(lambda *args, **kwargs: CENTRING[name](method, *args, **kwargs))


@pytest.mark.parametrize("name", CENTRING)
def test_a_subclass_centres_the_advantages(compare, name):
    ours, _ = compare(change=lambda base: type("Centring", (base,), {name: centring(base, name)}))
    assert (ours["packed"] > 1, any(skipped(ours))) == (True, name != "_compute_loss")
    assert ours["rebalanced"] == 2 * (name == "_generate_and_score_completions")


@pytest.mark.parametrize("name", ["_prepare_inputs", "compute_loss", "_compute_loss"])
def test_a_library_patches_trls_class(compare, monkeypatch, name):
    monkeypatch.setattr(GRPOTrainer, name, centring(GRPOTrainer, name))
    ours, _ = compare()
    assert (ours["packed"] > 1, any(skipped(ours)), ours["rebalanced"]) == (True, name != "_compute_loss", 0)


def test_a_subclass_gives_zero_advantages_a_gradient(compare):
    def with_bonus(base):
        class WithBonus(base):
            def _generate_and_score_completions(self, inputs):
                batch = super()._generate_and_score_completions(inputs)
                return batch | {"advantages": batch["advantages"] + 0.5}

        return WithBonus

    assert compare({"num_iterations": 2}, change=with_bonus)[0]["logs"][0]["shaping/skipped_rollouts"] == 0


def test_a_loss_that_is_replaced_on_the_instance_is_not_skipped(build, caplog):
    trainer = build(ShapedGRPOTrainer, rewards=some_equal, settings={"max_steps": 1}, train_dataset=long_prompts())
    trainer._compute_loss = partial(ShapedGRPOTrainer._compute_loss, trainer)
    trainer.train()
    assert "its own loss" in caplog.text
    assert "shaping/skipped_rollouts" not in trainer.state.log_history[0]


def test_a_hook_that_adds_noise_is_seen(compare):
    def add_noise(trainer):
        layer = trainer.model.model.layers[0].mlp
        layer.register_forward_hook(lambda _, __, output: output + 0.1 * torch.randn_like(output))

    ours, _ = compare(change=after_the_first_step(add_noise), rollout_func=tiny.scripted(["ab", "cdef", "g"]))
    assert skipped(ours) == [True, False]


CHOICES = {
    "loss_type": ["grpo", "dapo", "bnpo", "dr_grpo", "cispo", "sapo", "luspo", "vespo"],
    "beta": [0.0, 0.04],
    "importance_sampling_level": ["token", "sequence"],
    "scale_rewards": ["group", "batch", "none"],
    "num_iterations": [1, 2],
    "gradient_accumulation_steps": [1, 2, 3],
    "steps_per_generation": [2, 4, 6],
    "per_device_train_batch_size": [4, 6],
    "mask_truncated_completions": [False, True],
    "pad_to_multiple_of": [None, 8],
    "off_policy_mask_threshold": [None, 0.01],  # at 0, rounding would decide for on-policy rollouts
    "delta": [None, 1.5],
    "temperature": [1.0, 0.7],
    "max_grad_norm": [0.0, 1.0],
}


def covering_every_pair():
    """A few configurations in which any two settings meet with all their values."""
    draw = random.Random(0)
    values = [(name, value) for name, options in CHOICES.items() for value in options]
    missing = {(one, other) for one, other in combinations(values, 2) if one[0] != other[0]}
    while missing:
        candidates = [{name: draw.choice(options) for name, options in CHOICES.items()} for _ in range(100)]
        best = max(candidates, key=lambda settings: len(missing.intersection(combinations(settings.items(), 2))))
        missing -= set(combinations(best.items(), 2))
        yield best


# The last two settings turn speed-ups off, so a pair that met only beside one of them would not be tested.
CONFIGURATIONS = list(covering_every_pair())
CONFIGURATIONS += [settings | {"entropy_coef": 0.05} for settings in CONFIGURATIONS[:3]]
CONFIGURATIONS += [CONFIGURATIONS[3] | {"top_entropy_quantile": 0.5}]


@pytest.mark.parametrize(
    "seed", [pytest.param(n, marks=pytest.mark.slow) if n >= 4 else n for n in range(len(CONFIGURATIONS))]
)
def test_every_pair_of_settings(compare, seed):
    settings = CONFIGURATIONS[seed] | {"max_steps": 3, "seed": seed}
    ours, _ = compare(settings | {"max_completion_length": 24, "learning_rate": 0.01})
    assert (ours["packed"] > 1) == ("top_entropy_quantile" not in settings)
