"""What needs a GPU. `make test-gpu` runs these, and the GPU layouts of test_scale.py."""

import json
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from torch.nn.attention import varlen
from trl import GRPOConfig

from tests import stand_in_varlen, tiny
from tests.processes import run, serving_with_vllm
from tests.trainers.signals.test_uncertainty import Probe
from trl_shaping import EARSTrainer
from trl_shaping.experiments.self_check.reference import plain_pass

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FIRST_GPU = {"CUDA_VISIBLE_DEVICES": "0"}
pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]
needs_vllm = pytest.mark.skipif(find_spec("vllm") is None, reason="needs vLLM")
two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")


def one_step(folder, settings):
    """In a process of its own. Writes the largest error in a rollout's uncertainty, and the step's log."""
    probe, rollouts = Probe(), []
    probe.top_k = 20

    def reward(prompts, completion_ids, **_):
        rollouts.extend(zip(prompts, completion_ids, strict=True))
        return tiny.token_reward(completion_ids)

    settings = {"use_cpu": False, "max_steps": 1, "learning_rate": 0, "temperature": 0.9} | settings
    args = GRPOConfig(**tiny.settings(folder, model_init_kwargs={"dtype": "float32"}, **settings))
    trainer = EARSTrainer(MODEL, reward, args, tiny.prompts(), methods=[probe])
    trainer.train()
    policy, encode = trainer.model.cpu(), trainer.processing_class.encode
    expected = torch.tensor(
        [plain_pass(policy, encode(prompt), list(ids), 0.9)["uncertainty"] for prompt, ids in rollouts]
    )
    error = (probe.groups.uncertainty.flatten() - expected).abs().max().item()
    (Path(folder) / "step.json").write_text(json.dumps(trainer.state.log_history[0] | {"error": error}))


def step_with(folder, **settings):
    output = run(sys.executable, "-m", "tests.trainers.test_gpu", folder, json.dumps(settings), env=FIRST_GPU)
    return json.loads((folder / "step.json").read_text()) | {"fell_back": "one more pass" in output}


def vllm_serve(gpu):
    flags = ["--weight-transfer-config", '{"backend": "nccl"}', "--gpu-memory-utilization", "0.3"]
    return serving_with_vllm(MODEL, *flags, env={"CUDA_VISIBLE_DEVICES": str(gpu)})


@pytest.mark.parametrize("settings", [{}, {"generation_kwargs": {"prefill_chunk_size": 2}}], ids=["hook", "fallback"])
def test_entropy_with_transformers(tmp_path, settings):
    step = step_with(tmp_path, **settings)
    assert (step["error"] < 1e-3, step["fell_back"]) == (True, bool(settings))


@pytest.mark.parametrize("window", [(-1, 0), (4, 0)])
def test_varlen_attn_does_what_its_stand_in_does(window):
    ends = torch.tensor([[0, 9, 12, 40], [0, 9, 21, 58]], dtype=torch.int32, device="cuda")
    states = [torch.randn(*shape, 64, device="cuda", dtype=torch.bfloat16) for shape in ((40, 4), (58, 2), (58, 2))]
    results = []
    for function, dtype in ((varlen.varlen_attn, torch.bfloat16), (stand_in_varlen.varlen_attn, torch.float32)):
        inputs = [part.to(dtype).requires_grad_() for part in states]
        attended = function(*inputs, *ends, 28, 37, scale=0.2, window_size=window, enable_gqa=True)
        results.append([part.float() for part in (attended, *torch.autograd.grad(attended.sum(), inputs))])
    torch.testing.assert_close(*results, atol=0.1, rtol=0.05)


def test_a_real_architecture_takes_the_varlen_route_to_stocks_gradient():
    output = run(sys.executable, "-m", "trl_shaping", "check", "--model", MODEL, "--use_vllm", "false", env=FIRST_GPU)
    assert "packed with varlen_attn" in output


def assert_vllm_step(step):
    assert not step["fell_back"]
    assert step["error"] < 0.1  # vLLM runs the checkpoint in bfloat16
    assert step["sampling/sampling_logp_difference/mean"] < 0.2  # the likeliest token's logprob would be nats away


@needs_vllm
def test_training_with_colocated_vllm(tmp_path):
    assert_vllm_step(step_with(tmp_path, use_vllm=True, vllm_mode="colocate", vllm_max_model_length=256))


@needs_vllm
@two_gpus
def test_training_with_a_vllm_server(tmp_path):
    with vllm_serve(gpu=1) as url:
        assert_vllm_step(step_with(tmp_path, use_vllm=True, vllm_mode="server", vllm_server_base_url=url))


@needs_vllm
def test_evaluation_gives_transformers_greedy_completions(tmp_path):
    def completions(name, *flags):
        shared = ["--model_name_or_path", MODEL, "--tasks", "number_sets", "--max_questions", 16, "--temperature", 0]
        shared += ["--max_new_tokens", 4, "--output_dir", tmp_path / name]
        run(sys.executable, "-m", "trl_shaping", "eval", *shared, *flags, env=FIRST_GPU)
        lines = (tmp_path / name / "samples/number_sets.jsonl").read_text().splitlines()[1:]
        return {(row["key"], row["completion"]) for row in map(json.loads, lines)}

    expected = completions("transformers")
    assert len(completions("colocated", "--use_vllm") & expected) >= 12  # bfloat16 may break a near tie
    with vllm_serve(gpu=0) as url:
        assert len(completions("server", "--vllm_server_base_url", url) & expected) >= 12


if __name__ == "__main__":
    one_step(sys.argv[1], json.loads(sys.argv[2]))
