"""TRL's real vLLM code, colocated and as a client, on a stand-in engine."""

import json

import pytest
import torch
from peft import LoraConfig
from trl import GRPOConfig, GRPOTrainer

from tests import stand_in_vllm, tiny
from tests.files import write_jsonl
from tests.processes import error_of
from tests.trainers.signals.test_uncertainty import ARCHITECTURES, Probe, assert_uncertainty, measure
from tests.watching import assert_trained_on, watch
from trl_shaping import EARSConfig, EARSTrainer
from trl_shaping.cli import main
from trl_shaping.reward_model.traces.providers import build_provider
from trl_shaping.sampling import LocalModel, Request

pytestmark = pytest.mark.slow

NO_CORRECTION = {"vllm_importance_sampling_correction": False}


@pytest.mark.parametrize("architecture", ["llama", "qwen2", "gemma2"])
@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("route", ["generation", "colocate", "server", "fallback"])
def test_every_route_gives_the_entropy_of_a_plain_pass(vllm, tmp_path, caplog, architecture, lora, route):
    """Each is within 5e-5 of it, so any two are within 1e-4."""
    model = tiny.save_policy(tmp_path / "model", architecture, **ARCHITECTURES[architecture])
    settings = {"generation": {}, "fallback": {"generation_kwargs": {"prefill_chunk_size": 2}}}.get(route)
    peft_config = LoraConfig(target_modules="all-linear", init_lora_weights=False) if lora else None
    groups, passes = measure(
        model, tmp_path, vllm(model, route) if settings is None else settings, peft_config=peft_config
    )
    assert groups.uncertainty.flatten().tolist() == pytest.approx([row["uncertainty"] for row in passes], abs=5e-5)
    assert ("one more pass" in caplog.text) == (route == "fallback")


@pytest.mark.parametrize(
    ("mode", "engine", "settings", "reason"),
    [
        ("colocate", {}, {"top_k": Probe.top_k}, None),
        ("colocate", {}, {"top_k": Probe.top_k - 1}, "come after top_k"),
        ("colocate", {}, {"top_p": 0.8, "repetition_penalty": 1.5}, "come after top_p and repetition_penalty"),
        ("colocate", {}, {"generation_kwargs": {"top_p": 0.8}}, "come after top_p"),
        ("colocate", {}, {"generation_kwargs": {"bad_words": ["x"]}}, "come after bad_words"),
        ("colocate", {}, {"temperature": 1.0, "generation_kwargs": {"temperature": 0.7, "max_tokens": 4}}, None),
        ("server", {"max_logprobs": 5}, {}, "at most 5 logprobs"),
        ("server", {}, {"top_p": 0.8}, "come after top_p"),
        ("server", {"logprobs_mode": "raw_logprobs"}, {"top_p": 0.8, "top_k": 3, "repetition_penalty": 1.5}, None),
    ],
)
def test_unusable_logprobs_fall_back_and_say_why_once(vllm, model, tmp_path, caplog, mode, engine, settings, reason):
    twice = {"gradient_accumulation_steps": 2, "steps_per_generation": 1}
    groups, passes = measure(model, tmp_path, vllm(model, mode, **engine) | NO_CORRECTION | twice | settings)
    assert_uncertainty(groups, [row["uncertainty"] for row in passes[8:]])
    said = [message for message in caplog.messages if "one more pass" in message]
    assert [reason in message for message in said] == ([True] if reason else [])


@pytest.mark.parametrize("mode", ["colocate", "server"])
def test_a_nan_logprob_falls_back(vllm, model, tmp_path, monkeypatch, caplog, mode):
    sample = stand_in_vllm.LLM._sample

    def with_nan(*args):
        output = sample(*args)
        if mode == "colocate":
            output.logprobs.logprobs[2] = float("nan")
        else:
            list(output.logprobs[0].values())[2].logprob = float("nan")
        return output

    monkeypatch.setattr(stand_in_vllm.LLM, "_sample", with_nan)
    groups, passes = measure(model, tmp_path, vllm(model, mode))
    assert_uncertainty(groups, [row["uncertainty"] for row in passes])
    assert "one more pass" in caplog.text


@pytest.mark.parametrize(("kwargs", "decodes"), [({}, False), ({"detokenize": False}, False), ({"stop": ["xx"]}, True)])
def test_vllm_decodes_only_for_stop_strings(vllm, model, tmp_path, caplog, kwargs, decodes):
    args = GRPOConfig(**tiny.settings(tmp_path, max_steps=1, generation_kwargs=kwargs, **vllm(model, "colocate")))
    (trainer := EARSTrainer(model, tiny.token_reward, args, tiny.prompts())).train()
    assert [request.detokenize for request in trainer.vllm_generation.llm.requests] == [decodes]
    assert ("one more pass" in caplog.text, "flat_logprobs" in trainer.vllm_generation.generation_kwargs) == (
        False,
        False,
    )


@pytest.mark.parametrize("mode", ["colocate", "server"])
def test_importance_sampling_and_the_number_of_passes_are_stock(vllm, model, tmp_path, mode):
    def first_step(trainer_class, config_class, **more):
        settings = {"max_steps": 1, "temperature": 1.5, **more}
        args = config_class(**tiny.settings(tmp_path, **settings, **vllm(model, mode)))
        trainer, seen, passes = trainer_class(model, tiny.token_reward, args, tiny.prompts()), [], []
        compute_loss = trainer.compute_loss
        trainer.compute_loss = lambda model, inputs, **kwargs: seen.append(inputs) or compute_loss(model, inputs)
        trainer.model.get_input_embeddings().register_forward_hook(lambda *_: passes.append(1))
        trainer.train()
        ratios = {key: value for key, value in trainer.state.log_history[0].items() if key.startswith("sampling/")}
        return seen[0]["sampling_per_token_logps"], ratios, len(passes)

    ours = first_step(EARSTrainer, EARSConfig, skip_zero_advantage=False)  # skipping changes the rounding
    stock = first_step(GRPOTrainer, GRPOConfig)
    assert torch.equal(ours[0], stock[0])
    assert ours[1:] == stock[1:]
    assert ours[1]["sampling/importance_sampling_ratio/mean"] == pytest.approx(1, abs=1e-4)
    assert ours[0].min() < -5  # some sampled tokens are outside the 20 likeliest


@pytest.mark.parametrize("mode", ["colocate", "server"])
def test_ears_follows_the_weights_over_several_steps_and_in_evaluation(vllm, model, tmp_path, mode):
    args = GRPOConfig(**tiny.settings(tmp_path, max_steps=4, learning_rate=1e-2, **vllm(model, mode)))
    trainer = EARSTrainer(model, tiny.token_reward, args, tiny.prompts(), tiny.prompts(2))
    records = watch(trainer)
    trainer.train()
    trainer.evaluate()
    assert_trained_on(records, 4, total_steps=4)


class TestSamplingFromAServer:
    @pytest.fixture
    def server(self, model):
        llm = stand_in_vllm.LLM(model)
        with stand_in_vllm.serving(llm, window=12) as url:
            yield llm, url

    @pytest.fixture
    def flags(self, model, server, tmp_path):
        task = write_jsonl(tmp_path / "task.jsonl", [{"prompt": f"q{i}", "answer": "A"} for i in range(3)])
        flags = {"tasks": task, "output_dir": tmp_path / "out", "model_name_or_path": model, "num_samples": 4}
        return ["eval", *(f"--{key}={value}" for key, value in flags.items()), "--vllm_server_base_url", server[1]]

    def test_evaluation_sends_a_seed_each_and_keeps_within_the_window(self, server, flags, tmp_path):
        main(flags)
        requests = server[0].requests
        assert len({request.seed for request in requests}) == 12
        assert {(r.temperature, r.top_p, r.top_k, r.repetition_penalty, r.max_tokens) for r in requests} == {
            (0.6, 0.95, 0, 1.0, 10)
        }
        assert json.loads((tmp_path / "out/results.json").read_text())["tasks"]["task"]["questions"] == 3

    def test_a_source_of_traces_gives_the_servers_tokens_as_written(self, model, server):
        _, source = build_provider("weak", {"model_name_or_path": model, "vllm_server_base_url": server[1] + "/v1"})
        ((_, completion),) = next(source.sample([Request("q", "q")]))
        output = server[0]._sample(tiny.tokenizer().encode("q"), server[0].requests[0])
        is_finished = output.finish_reason == "stop"
        assert completion == (
            tiny.tokenizer().decode(output.token_ids[: -1 if is_finished else None]),
            output.finish_reason,
        )

    def test_a_server_with_another_model_is_refused_unless_it_is_named(self, flags, tmp_path, capsys):
        other = ["--model_name_or_path", tiny.save_policy(tmp_path / "other")]
        assert "serves served, and not" in error_of([*flags, *other], capsys)
        assert not (tmp_path / "out").exists()
        main([*flags, *other, "--vllm_server_model", "served"])
        assert (tmp_path / "out/results.json").exists()

    def test_a_prompt_past_the_window_is_named(self, model, server):
        with pytest.raises(ValueError, match="20 tokens, but the model's window is 12"):
            next(LocalModel(model_name_or_path=model, vllm_server_base_url=server[1]).sample([Request("q", "q" * 20)]))
