"""TRL's other settings, and completions that a policy should never write, under both methods at once."""

import math
from types import SimpleNamespace

import pytest
import torch
import trl
from accelerate import ParallelismConfig
from datasets import Dataset
from transformers import AutoModelForCausalLM

from tests import tiny
from tests.trainers.signals.test_uncertainty import Probe, assert_uncertainty
from tests.watching import expected_advantages
from trl_shaping import EARSTrainer, VANEConfig, VANETrainer
from trl_shaping.experiments.self_check import reference
from trl_shaping.experiments.self_check.reference import plain_pass
from trl_shaping.methods import VANE
from trl_shaping.rewards import (
    GatedProcessReward,
    VANEReward,
    math_correctness_reward,
    set_correctness_reward,
    think_answer_format_reward,
)
from trl_shaping.trainers.checks.settings import check_parallelism


def both(build, embedder, rewards=tiny.token_reward, settings=None, **kwargs):
    methods = [VANE(embedding_model=embedder)]
    return build(EARSTrainer, rewards=rewards, settings=settings, methods=methods, **kwargs)


def assert_recomputed(build, embedder, rewards=tiny.token_reward, settings=None, **kwargs):
    """Each batch's advantages against a recomputation at that moment, and then what reaches the loss against those."""
    trainer = both(build, embedder, rewards, settings, answer_extractor=tiny.parity_answer, **kwargs)
    made, trained, tokenizer = [], [], trainer.processing_class
    generate, make_batch, compute_loss = (
        trainer._generate,
        trainer._generate_and_score_completions,
        trainer.compute_loss,
    )
    generated = []

    def checking(inputs):
        batch, records = make_batch(inputs), []
        for prompt, ids in zip(*generated.pop()[:2], strict=True):
            text = tokenizer.decode(ids[:-1] if ids[-1] in trainer.eos_token_ids else ids)
            record = {"step": trainer.state.global_step, "completion": ids, "text": text}
            records.append(record | plain_pass(trainer.model, prompt, ids, 1.0))
        size = 4 if trainer.model.training else trainer.num_generations_eval
        groups = [records[i : i + size] for i in range(0, len(records), size)]
        expected = [a for group in groups for a in expected_advantages(group, total_steps=4, embedder=embedder)]
        assert batch["advantages"].tolist() == pytest.approx(expected, abs=1e-3)
        made.extend(batch["advantages"].tolist() * (trainer.num_iterations if trainer.model.training else 1))
        return batch

    trainer._generate = lambda prompts: generated.append(generate(prompts)) or generated[-1]
    trainer._generate_and_score_completions = checking
    trainer.compute_loss = lambda m, inputs, **k: (
        trained.extend(inputs["advantages"].tolist()) or compute_loss(m, inputs)
    )
    trainer.train()
    assert sorted(trained) == sorted(made)
    assert max(made) > 0.1


@pytest.mark.parametrize(
    "settings",
    [
        {"num_iterations": 2},
        {"steps_per_generation": 2, "per_device_train_batch_size": 6},
        {"gradient_accumulation_steps": 4, "steps_per_generation": 2, "per_device_train_batch_size": 2},
        {"mask_truncated_completions": True, "max_completion_length": 4},
        {"eval_strategy": "steps", "eval_steps": 1, "num_generations_eval": 3, "per_device_eval_batch_size": 6},
    ],
    ids=str,
)
def test_a_setting(build, embedder, settings):
    assert_recomputed(build, embedder, settings={"max_steps": 4} | settings, eval_dataset=tiny.prompts(3))


def test_continuous_batching(build, embedder):
    settings = {"max_steps": 4, "use_transformers_continuous_batching": True}
    settings["transformers_continuous_batching_config"] = {"num_blocks": 16, "block_size": 32, "max_batch_tokens": 64}
    assert_recomputed(build, embedder, settings=settings)


def test_iterable_data(build, embedder):
    assert_recomputed(build, embedder, settings={"max_steps": 4}, train_dataset=tiny.prompts().to_iterable_dataset(3))


def test_weighted_async_and_none_rewards(build, embedder):
    async def doubled_if_odd(completion_ids, **kwargs):
        return [
            2 * score if len(ids) % 2 and (score := tiny.score(ids)) is not None else None for ids in completion_ids
        ]

    def if_even(completion_ids, **kwargs):
        return [None if len(ids) % 2 else tiny.score(ids) for ids in completion_ids]

    assert_recomputed(build, embedder, [doubled_if_odd, if_even], {"max_steps": 4, "reward_weights": [0.5, 1]})


def test_scale_rewards_none_subtracts_the_weighted_mean_only(build):
    def advantages(scale):
        trainer = build(EARSTrainer, settings={"max_steps": 1, "scale_rewards": scale})
        trainer.train()
        return torch.tensor(trainer._logs["advantages"]), torch.tensor(trainer._logs["rewards"]["token_reward"])

    (unscaled, rewards), (scaled, _) = advantages("none"), advantages("group")
    baselines = (rewards - unscaled).view(2, 4)
    assert (baselines - baselines.nanmean(1, keepdim=True)).nan_to_num().abs().max() < 1e-6
    assert torch.equal(unscaled.sign(), scaled.sign())
    assert not torch.allclose(unscaled, scaled)


def test_tools_count_only_the_policys_own_tokens(model, tmp_path):
    def double(number: int) -> int:
        """Doubles a number.

        Args:
            number: The number.
        """
        return 2 * number

    policy, tokenizer = tiny.tool_user(model)
    call = '<tool_call>\n{"name": "double", "arguments": {"number": 21}}\n</tool_call>'
    turns = iter([[call, "no", call, "never"], ["Answer: 42", "Answer: 41"]])
    probe, generated = Probe(), []
    settings = {"max_steps": 1, "per_device_train_batch_size": 4, "learning_rate": 0, "max_completion_length": 400}
    args = trl.GRPOConfig(**tiny.settings(tmp_path, **settings))
    data = Dataset.from_dict({"prompt": [[{"role": "user", "content": "q"}]], "answer": ["42"]})
    probe.top_k = 20
    trainer = EARSTrainer(policy, math_correctness_reward, args, data, None, tokenizer, tools=[double], methods=[probe])
    tiny.script_turns(trainer, turns)
    generate = trainer._generate
    trainer._generate = lambda prompts: generated.append(generate(prompts)) or generated[-1]
    trainer.train()

    expected = []
    for prompt, completion, mask in zip(*generated[0][:3], strict=True):
        entropies = torch.tensor(plain_pass(trainer.model, prompt, completion, 1.0)["entropies"])
        expected.append(entropies[torch.tensor(mask).bool()].mean().item())
    assert [0 in mask for mask in generated[0][2]] == [True, False, True, False]
    assert_uncertainty(probe.groups, expected)
    assert list(trainer._logs["advantages"]) == pytest.approx(reference.ears([1, 0, 0, 0], expected, 0.5), abs=1e-3)


def test_groups_that_mix_prompts_are_warned_of(build):
    counter = iter(range(10**6))
    data = tiny.prompts().with_transform(lambda rows: {"prompt": [f"{p}{next(counter)}" for p in rows["prompt"]]})
    with pytest.warns(UserWarning, match="one group have different prompts"):
        build(EARSTrainer, settings={"max_steps": 1}, train_dataset=data).train()


def test_ranks_that_share_their_prompts_are_refused():
    check_parallelism(SimpleNamespace(parallelism_config=ParallelismConfig(dp_replicate_size=2, dp_shard_size=2)))
    with pytest.raises(ValueError, match="Tensor, context and sequence parallelism"):
        check_parallelism(SimpleNamespace(parallelism_config=ParallelismConfig(tp_size=2)))


def test_the_embedder_takes_a_device_and_a_dtype(build, embedder):
    settings = {"vane_embedding_model": embedder, "vane_embedding_dtype": "bfloat16", "max_steps": 1}
    trainer = build(VANETrainer, VANEConfig, settings=settings, answer_extractor=tiny.parity_answer)
    trainer.train()
    assert trainer._signals.embedder.model.dtype == torch.bfloat16
    assert trainer.state.log_history[0]["vane/semantic_novelty"] > 0
    elsewhere = build(VANETrainer, VANEConfig, settings=settings | {"vane_embedding_device": "meta"})
    assert elsewhere._signals.embedder.model.device.type == "meta"
    reward = VANEReward(math_correctness_reward, 2, embedding_model=embedder, embedding_dtype=torch.float16)
    reward(["q", "q"], ["Answer: 1", "Answer: 2"], answer=["1", "1"])
    assert reward._embedder.model.dtype == torch.float16
    for setting, message in (({"embedding_dtype": "bf16"}, "Unknown dtype"), ({"embedding_device": "gpu"}, "cuda:7")):
        with pytest.raises(ValueError, match=message):
            VANE(**setting)


LONG = "word " * 20_000
GROUPS = {
    "odd": [
        "",
        "<think>cut off in the mid",
        f"<think>{LONG}</think><answer>{{gold}}</answer>",
        "答案是三 ответ 🙂 جواب",
    ],
    "unreadable": ["", "no", "<answer></answer>", "<think>"],
    "equal": ["<think>so</think><answer>{gold}</answer>"] * 4,
}


@pytest.mark.parametrize(
    ("correctness", "gold"), [(set_correctness_reward, "A"), (math_correctness_reward, "3")], ids=["choices", "math"]
)
@pytest.mark.parametrize("embedding_model", ["policy", "model"])
def test_odd_completions_give_finite_advantages(
    model, embedder, reward_model, tmp_path, correctness, gold, embedding_model
):
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens([LONG[:2000], *GROUPS["odd"][3].split()])  # so that 100,000 characters fit a tiny model
    policy = AutoModelForCausalLM.from_pretrained(model)
    policy.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    texts = [text.replace("{gold}", gold) for group in GROUPS.values() for text in group]

    def rollout(prompts, trainer):
        output = tiny.scripted(texts)(prompts, trainer)
        output["completion_ids"][1].pop()  # its end token
        return output

    rewards = [correctness, think_answer_format_reward, GatedProcessReward(reward_model, gate=correctness)]
    trainer = EARSTrainer(
        policy,
        rewards,
        trl.GRPOConfig(**tiny.settings(tmp_path, max_steps=1, per_device_train_batch_size=12)),
        Dataset.from_dict({"prompt": ["a", "b", "c"], "answer": [gold] * 3}),
        processing_class=tokenizer,
        methods=[VANE(embedding_model=embedder if embedding_model == "model" else "policy")],
        rollout_func=rollout,
    )
    trainer.train()
    advantages = list(trainer._logs["advantages"])
    assert max(map(len, trainer._logs["completion"])) >= 100_000
    assert all(map(math.isfinite, advantages))
    assert (advantages.index(max(advantages)), advantages[4:]) == (2, [0] * 8)
    assert all(weight.isfinite().all() for weight in trainer.model.parameters())
