"""Finished rows leave the batch, and nothing else changes."""

import pytest
import torch
from transformers import AutoModelForCausalLM
from trl import GRPOConfig, GRPOTrainer

from tests import stand_in_vllm, tiny
from trl_shaping import ShapedGRPOConfig, ShapedGRPOTrainer
from trl_shaping._utils.devices import seeded
from trl_shaping.methods import ShapingMethod
from trl_shaping.sampling import LocalModel, Request
from trl_shaping.sampling.finished_rows import dropping_finished_rows

ARCHITECTURES = {
    "llama": {},
    "mistral": {"sliding_window": 6},
    "gemma2": {"sliding_window": 6, "final_logit_softcapping": 3.0},
    "gemma4_text": tiny.GEMMA_4,
    "gpt2": {},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
}


def rows_in_passes(model):
    """Fills with each pass's rows, and whether cuDNN's attention was allowed in it."""
    seen = []

    def note(module, args):
        seen.append((len(args[0]), torch.backends.cuda.cudnn_sdp_enabled()))

    model.get_input_embeddings().register_forward_pre_hook(note)
    return seen


def both_ways(folder, **options):
    """The tokens, which must be the same either way, and the passes that drop rows."""
    model = AutoModelForCausalLM.from_pretrained(folder).eval()
    tokenizer = tiny.tokenizer()
    inputs = tokenizer(tiny.prompts()["prompt"][:], padding=True, padding_side="left", return_tensors="pt")
    options = {"do_sample": True, "max_new_tokens": 60, "temperature": 2.0, "tokenizer": tokenizer} | options
    torch.manual_seed(0)
    expected = model.generate(**inputs, **options)
    state = torch.get_rng_state()
    passes = rows_in_passes(model)
    with dropping_finished_rows(model):
        for _ in range(2):  # as for an agent's turns
            passes.clear()
            torch.manual_seed(0)
            assert model.generate(**inputs, **options).tolist() == expected.tolist()
    assert torch.equal(torch.get_rng_state(), state)
    assert torch.backends.cuda.cudnn_sdp_enabled()
    return expected[:, inputs.input_ids.size(1) :], passes


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_a_row_leaves_within_eight_tokens_of_its_end(tmp_path, architecture):
    tokens, passes = both_ways(tiny.save_policy(tmp_path, architecture, **ARCHITECTURES[architecture]))
    is_end = torch.isin(
        tokens, torch.tensor(AutoModelForCausalLM.from_pretrained(tmp_path).generation_config.eos_token_id)
    )
    lengths = (is_end.cumsum(1) == 0).sum(1) + 1
    assert [rows for rows, _ in passes] == [int((lengths > step - step % 8).sum()) for step in range(len(passes))]
    assert passes[-1][0] < len(tokens) / 2
    assert {rows for rows, may_use_cudnn in passes if may_use_cudnn} == {len(tokens)}


@pytest.mark.parametrize(
    "options",
    [
        {"stop_strings": ["a", "b", "c"], "eos_token_id": 1},
        {"top_p": 0.8, "repetition_penalty": 1.3},
        {"num_return_sequences": 2},
        {"guidance_scale": 1.5},
        {"prefill_chunk_size": 3},
    ],
    ids=str,
)
def test_other_sampling_settings(model, options):
    tokens, passes = both_ways(model, **options)
    assert min(passes)[0] < len(tokens)


@pytest.mark.parametrize(
    "options", [{"num_beams": 2}, {"cache_implementation": "static"}, {"use_cache": False}], ids=str
)
def test_what_it_does_not_know_keeps_all_rows(model, options):
    assert len({rows for rows, _ in both_ways(model, **options)[1]}) == 1


def test_positions_that_depend_on_the_longest_row_keep_all_rows(tmp_path):
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 100.0}
    assert len(set(both_ways(tiny.save_policy(tmp_path, rope_parameters=rope))[1])) == 1


def test_training_samples_stocks_rollouts_and_reads_the_same_signals(build, caplog):
    class Probe(ShapingMethod):
        needs = ("uncertainty", "logprobs", "embeddings")
        embedding_model = "policy"

        def shape_rewards(self, groups):
            self.groups = groups
            return groups.rewards

    def sampled(trainer_class, config_class, more=None, **kwargs):
        rollouts = []

        def reward(completion_ids, **_):
            rollouts.extend(completion_ids)
            return [float(len(ids)) for ids in completion_ids]

        sizes = {"max_steps": 2, "max_completion_length": 60, "per_device_train_batch_size": 24, "learning_rate": 0}
        trainer = build(trainer_class, config_class, reward, sizes | (more or {}), **kwargs)
        passes = rows_in_passes(trainer.model)
        trainer.train()
        return rollouts, sum(rows for rows, _ in passes), trainer.state.log_history[1]["entropy"]

    fast, plain = Probe(), Probe()
    rollouts, rows, entropy = sampled(GRPOTrainer, GRPOConfig)
    ours = sampled(ShapedGRPOTrainer, ShapedGRPOConfig, methods=[fast])
    sampled(ShapedGRPOTrainer, ShapedGRPOConfig, {"skip_zero_advantage": False}, methods=[plain])
    assert (ours[0], ours[2]) == (rollouts, pytest.approx(entropy, abs=1e-4))
    assert ours[1] < 0.6 * rows
    for signal in Probe.needs:
        torch.testing.assert_close(getattr(fast.groups, signal), getattr(plain.groups, signal), atol=1e-4, rtol=1e-4)
    assert "more pass" not in caplog.text
    assert "pass of their own" not in caplog.text


def test_evaluation_drops_rows_and_leaves_the_random_state_alone(model):
    sampler = LocalModel(model_name_or_path=model, max_new_tokens=60)
    passes = rows_in_passes(sampler._loaded()._model)
    state = torch.get_rng_state()
    list(sampler.sample([Request("q", "q?", draw) for draw in range(16)]))
    assert passes[0][0] == 16 > 2 * passes[-1][0]
    assert torch.equal(torch.get_rng_state(), state)


def test_seeding_restores_an_accelerators_generator(monkeypatch):
    states = {"cuda:1": torch.tensor([7], dtype=torch.uint8)}
    monkeypatch.setattr(torch.cuda, "get_rng_state", lambda device: states[str(device)])
    monkeypatch.setattr(torch.cuda, "set_rng_state", lambda state, device: states.update({str(device): state}))
    monkeypatch.setattr(torch, "Generator", lambda device, make=torch.Generator: make())
    with seeded(torch.device("cuda", 1), 5):
        assert torch.equal(states["cuda:1"], torch.Generator("cpu").manual_seed(5).get_state())
    assert states["cuda:1"].tolist() == [7]


@pytest.mark.parametrize(
    ("given", "expected"),
    [({}, (False, True)), ({"stop": ["x"]}, (True, True)), ({"detokenize": True}, (True, False))],
    ids=str,
)
def test_vllm_is_read_cheaply_without_any_method(build, model, vllm, given, expected):
    settings = vllm(model, "colocate") | {"max_steps": 1, "generation_kwargs": given}
    runs = [build(trainer_class, settings=settings) for trainer_class in (GRPOTrainer, ShapedGRPOTrainer)]
    for trainer in runs:
        trainer.train()
    engine = runs[1].vllm_generation.llm
    assert isinstance(engine, stand_in_vllm.LLM)
    assert (engine.requests[0].detokenize, engine.requests[0].flat_logprobs) == expected
    for metric in ("reward", "grad_norm", "sampling/importance_sampling_ratio/mean"):
        assert runs[1].state.log_history[0][metric] == pytest.approx(runs[0].state.log_history[0][metric], abs=1e-4)


def test_the_update_after_an_extra_pass_has_the_kernels_of_training(build):
    """transformers chooses a model's kernels when its `train` is called."""
    trainer = build(ShapedGRPOTrainer, methods=["ears"], rollout_func=tiny.scripted(["ab", "abc", "b"]))
    modes, in_updates = [], []
    train = trainer.model.train
    trainer.model.train = lambda mode=True: modes.append(mode) or train(mode)
    trainer.model.register_forward_pre_hook(
        lambda *_: in_updates.append(modes[-1]) if torch.is_grad_enabled() else None
    )
    trainer.train()
    assert False in modes
    assert set(in_updates) == {True}
