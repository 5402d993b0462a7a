"""The trainers on the real engine."""

from functools import partial

import pytest
import torch
from trl import GRPOConfig, GRPOTrainer
from trl.generation.vllm_client import VLLMClient

from tests import episodes, tiny
from tests.processes import serving_with_vllm
from tests.trainers.signals.test_uncertainty import TEMPERATURE, Probe, assert_uncertainty, measure
from tests.watching import assert_trained_on, groups_of, watch
from trl_shaping import EARSConfig, EARSTrainer, ShapedGRPOConfig, ShapedGRPOTrainer, VANEConfig, VANETrainer
from trl_shaping.experiments import check
from trl_shaping.methods import Distill, Unlikeliness
from trl_shaping.rewards import JudgeReward

from . import cpu_build

pytestmark = pytest.mark.vllm


@pytest.fixture(params=["colocate", "server"])
def either_mode(request, monkeypatch):
    """TRL sends weights to a server over NCCL only, so a server keeps those that it started with."""
    if request.param == "colocate":
        return request.getfixturevalue("colocated")
    for name in ("init_communicator", "update_named_params"):
        monkeypatch.setattr(VLLMClient, name, lambda *args, **kwargs: None)
    return {"use_vllm": True, "vllm_mode": "server", "vllm_server_base_url": request.getfixturevalue("real_server")}


def assert_vllm_follows_the_weights(trainer):
    gaps = [log["sampling/sampling_logp_difference/max"] for log in trainer.state.log_history[:-1]]
    assert (len(gaps), max(gaps) < 1e-3) == (trainer.args.max_steps, True)


def test_uncertainty_is_that_of_a_pass_of_the_policy(wide_model, either_mode, tmp_path, caplog):
    groups, passes = measure(wide_model, tmp_path, either_mode)
    assert_uncertainty(groups, [row["uncertainty"] for row in passes])
    assert "one more pass" not in caplog.text


def test_ears(wide_model, colocated, tmp_path, caplog):
    args = EARSConfig(**tiny.settings(tmp_path, max_steps=4, **colocated))
    records = watch(trainer := EARSTrainer(wide_model, tiny.token_reward, args, tiny.prompts()))
    trainer.train()
    assert_trained_on(records, 4, total_steps=4)
    assert_vllm_follows_the_weights(trainer)
    assert "one more pass" not in caplog.text


def test_vane(wide_model, embedder, colocated, tmp_path):
    # Three tokens always fit the embedder's window, which the recomputation needs.
    args = VANEConfig(**tiny.settings(tmp_path, vane_embedding_model=embedder, max_completion_length=3, **colocated))
    trainer = VANETrainer(wide_model, tiny.token_reward, args, tiny.prompts(), answer_extractor=tiny.parity_answer)
    records = watch(trainer)
    trainer.train()
    assert_trained_on(records, 4, embedder=embedder)
    assert_vllm_follows_the_weights(trainer)


def test_a_method_gets_the_logprobs_of_the_policy_from_vllm(wide_model, colocated, tmp_path, caplog):
    probe, rollouts = Probe(), []
    probe.needs = ("logprobs",)

    def reward(prompts, completion_ids, **_):
        rollouts.extend(zip(tiny.tokenizer()(prompts)["input_ids"], completion_ids, strict=True))
        return [float(sum(ids) % 2) for ids in completion_ids]

    args = ShapedGRPOConfig(
        **tiny.settings(tmp_path, max_steps=1, learning_rate=0, temperature=TEMPERATURE, **colocated)
    )
    trainer = ShapedGRPOTrainer(wide_model, reward, args, tiny.prompts(), methods=[probe, Unlikeliness()])
    trainer.train()
    expected = []
    for prompt, ids in rollouts:
        logits = trainer.model(torch.tensor([prompt + ids])).logits[0, len(prompt) - 1 : -1] / TEMPERATURE
        expected.append(logits.log_softmax(-1)[range(len(ids)), ids].mean().item())
    assert probe.groups.logprobs.flatten().tolist() == pytest.approx(expected, abs=1e-4)
    assert trainer.state.log_history[0]["shaping/advantage_change"] > 0
    assert "one more pass" not in caplog.text


def test_dynamic_sampling(wide_model, colocated, tmp_path):
    def reward(prompts, completion_ids, **_):
        return [0.0 if "xx" in p else tiny.score(ids) for p, ids in zip(prompts, completion_ids, strict=True)]

    args = EARSConfig(**tiny.settings(tmp_path, dynamic_sampling=True, dynamic_sampling_rounds=12, **colocated))
    records = watch(trainer := EARSTrainer(wide_model, reward, args, tiny.prompts()))
    trainer.train()
    assert_trained_on(records, 4, total_steps=3)
    assert [any(record["advantage"] for record in group) for group in groups_of(records)] == [True] * 6
    assert max(log["dynamic_sampling/rounds"] for log in trainer.state.log_history[:-1]) > 1
    assert_vllm_follows_the_weights(trainer)


def test_sampling_ratios_are_stock_trls(wide_model, either_mode, tmp_path):
    def first_step(trainer_class):
        settings = {"max_steps": 1, "temperature": 1.5}
        settings["generation_kwargs"] = (
            {"seed": 1} if either_mode["vllm_mode"] == "server" else {}
        )  # TRL seeds the other
        config_class = partial(EARSConfig, skip_zero_advantage=False) if trainer_class is EARSTrainer else GRPOConfig
        args = config_class(**tiny.settings(tmp_path, **settings, **either_mode))
        trainer, seen = trainer_class(wide_model, tiny.token_reward, args, tiny.prompts()), {}
        compute_loss = trainer.compute_loss
        trainer.compute_loss = lambda model, inputs, **_: seen.update(inputs) or compute_loss(model, inputs)
        trainer.train()
        ratios = {key: value for key, value in trainer.state.log_history[0].items() if key.startswith("sampling/")}
        return ratios | {key: seen[key] for key in ("completion_ids", "sampling_per_token_logps")}

    ours, stock = first_step(EARSTrainer), first_step(GRPOTrainer)
    torch.testing.assert_close(ours, stock, atol=1e-4, rtol=0)
    assert ours["sampling/importance_sampling_ratio/mean"] == pytest.approx(1, abs=1e-3)
    assert ours["sampling_per_token_logps"].min() < -5  # some sampled tokens are outside the 20 likeliest


@pytest.mark.parametrize("methods", [["ears"], ["vane", "ears"], ["unlikeliness", "repeat_penalty"]], ids="+".join)
def test_the_async_loop_gives_the_synchronous_advantages(
    wide_model, embedder, real_server, tmp_path, monkeypatch, methods
):
    from tests import async_rollouts

    async_rollouts.install(monkeypatch)
    methods = [{"name": name, "embedding_model": embedder} if name == "vane" else name for name in methods]
    scored = async_rollouts.run_loop(async_rollouts.build(wide_model, tmp_path, real_server, methods))
    of_level_groups = async_rollouts.assert_as_the_synchronous_trainer(wide_model, tmp_path, scored, methods)
    assert (of_level_groups > 0) == ("repeat_penalty" in methods)


def test_check_finds_vllm_and_passes(real_vllm):
    table = check().set_index("check")
    assert table["result"]["advantages, with vLLM"] == "pass", table["detail"].tolist()
    assert "fail" not in set(table["result"])


def test_a_server_as_the_teacher_agrees_with_the_local_model(model, wide_model, real_server, tmp_path):
    class Keeping(Distill):
        def token_advantages(self, tokens):
            self.logps = tokens.teacher_logps[tokens.mask]
            return super().token_advantages(tokens)

    methods, args = (
        [Keeping(teacher=wide_model), Keeping(teacher=real_server)],
        ShapedGRPOConfig(**tiny.settings(tmp_path, max_steps=1)),
    )
    for method in methods:
        ShapedGRPOTrainer(model, None, args, episodes.data(), methods=[method], rollout_func=episodes.rollout).train()
    torch.testing.assert_close(methods[0].logps, methods[1].logps, atol=1e-3, rtol=0)


def test_a_server_scores_given_tokens_at_temperature_1_whatever_is_asked(real_server):
    scores = [
        VLLMClient(real_server).get_sequence_logprobs([[20, 21, 22]], [1], 1, t)["actual_logprobs"] for t in (1, 0.5)
    ]
    torch.testing.assert_close(*scores, atol=1e-4, rtol=0)


def test_a_real_server_judges_a_group(real_vllm):
    """So small a judge writes the JSON only under a schema, and its scores mean nothing."""
    scores = {"properties": {number: {"enum": [0, 0.5, 1]} for number in "12"}, "required": ["1", "2"]}
    schema = {"properties": {"scores": scores | {"type": "object", "additionalProperties": False}}}
    schema |= {"type": "object", "required": ["scores"], "additionalProperties": False}
    shape = {"type": "json_schema", "json_schema": {"name": "scores", "schema": schema}}
    request, name = (
        {"response_format": shape, "temperature": 0, "max_tokens": 64},
        "HuggingFaceTB/SmolLM2-135M-Instruct",
    )
    with serving_with_vllm(name, *cpu_build.FLAGS, "--max-model-len", "512", module=cpu_build.__name__) as url:
        given = JudgeReward(name, f"{url}/v1", request=request)(["What is 2 + 2?"] * 3, ["4", "A fish.", "4"])
    assert (set(given) <= {0, 0.5, 1}, given[0]) == (True, given[2])
