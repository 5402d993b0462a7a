"""The same runs on 1, 2 and 4 real processes, and under real FSDP2 and ZeRO, from the shipped accelerate configs."""

import json
import os
import sys
from collections import defaultdict
from functools import cache
from itertools import product
from types import SimpleNamespace

import pytest
import torch
from accelerate.commands.config.config_args import load_config_from_file
from peft import AutoPeftModelForCausalLM
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from tests import tiny
from tests.processes import ON_LOOPBACK, ROOT, free_port, launch, on_ranks, python, run
from tests.scale_worker import TEXTS
from tests.watching import expected_advantages
from trl_shaping.experiments.self_check.reference import plain_pass
from trl_shaping.rewards import GatedProcessReward

WRAPPERS = {"ddp": "DistributedDataParallel", "fsdp2": "FSDP2", "zero2": "ZeRO-2", "zero3": "ZeRO-3"}
TWO_GPUS = [pytest.mark.gpu, pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")]

# What one process gives in these scenarios is the expected value for the other layouts.
COMPARED = ["fixed_full", "fixed_lora", "policy_full", "policy_lora", "reward_model_full", "reward_model_lora"]
COMPARED += ["distill", "one_row"]
EVERY_SCENARIO = [*COMPARED, "sampled_full", "sampled_lora", "vllm_full", "vllm_lora", "resumed_full", "resumed_lora"]
EVERY_SCENARIO += ["crash", "wrong_on_one_rank", "stream"]
# ZeRO-2 takes our paths for ZeRO-3 without gathering, and four ranks take those for two. So they run fewer scenarios.
LIGHT = [("zero2", 2, "cpu"), ("ddp", 4, "cpu")]
CORE_SCENARIOS = ["fixed_full", "policy_full", "sampled_full", "resumed_full", "one_row", "stream"]
LAYOUTS = [(config, 2, "cpu") for config in WRAPPERS] + [("ddp", 4, "cpu")]
LAYOUTS += [(config, 2, "cuda") for config in WRAPPERS]


def on_layouts(*scenarios):
    """Gives a test each of these scenarios, on each layout that runs it."""
    cases = []
    for layout, scenario in product(LAYOUTS, scenarios):
        config, ranks, device = layout
        if layout not in LIGHT or scenario in CORE_SCENARIOS:
            marks = pytest.mark.slow if device == "cpu" else TWO_GPUS
            cases.append(pytest.param(layout, scenario, id=f"{config}-{ranks}-{device}-{scenario}", marks=marks))
    return pytest.mark.parametrize(("layout", "scenario"), cases)


@pytest.fixture(scope="module")
def runs(model, embedder, reward_model, tmp_path_factory):
    @cache
    def runs(config, ranks, device):
        folder = tmp_path_factory.mktemp(f"{config}-{ranks}")
        worker = ["tests.scale_worker", model, embedder, reward_model, folder, device]
        scenarios = CORE_SCENARIOS if (config, ranks, device) in LIGHT else EVERY_SCENARIO
        if ranks == 1 and device == "cpu":
            python("-m", *worker, *COMPARED)
        elif ranks == 1:
            run(sys.executable, "-m", *worker, *COMPARED, env={"CUDA_VISIBLE_DEVICES": "0"})
        elif ranks == 4:
            on_ranks(ranks, "-m", *worker, *scenarios)
        else:
            options = ["--config_file", f"configs/accelerate/{config}.yaml", "--mixed_precision", "no"]
            # DeepSpeed would spend a minute compiling its helpers.
            launch(ranks, *options, "--module", *worker, *scenarios, env={"TORCHDYNAMO_DISABLE": "1"})

        def read(name):
            results = [json.loads((folder / f"{name}-{rank}.json").read_text()) for rank in range(ranks)]
            assert {result["world_size"] for result in results} == {ranks}
            assert ranks == 1 or {result["wrapper"] for result in results} == {WRAPPERS[config]}
            rows = sorted((row for result in results for row in result.get("rows", ())), key=lambda row: row[0])
            return SimpleNamespace(ranks=results, rows=rows, folder=folder / name)

        return read

    return runs


@pytest.fixture
def many(runs, layout):
    return runs(*layout)


@pytest.fixture
def one(runs, layout):
    return runs(None, 1, layout[2])


def weights(result):
    (file,) = result.folder.glob("*.safetensors")
    return load_file(file)


def assert_same_rollouts_and_advantages(rows, expected):
    assert [row[:3] for row in rows] == [row[:3] for row in expected]
    assert [row[3] for row in rows] == pytest.approx([row[3] for row in expected], abs=1e-4)


@on_layouts("fixed_full", "fixed_lora", "policy_full", "policy_lora")
def test_fixed_rollouts_give_the_advantages_and_weights_of_one_process(many, one, scenario):
    result, expected = many(scenario), one(scenario)
    assert sum(abs(row[3]) > 0.1 for row in expected.rows) >= 12
    assert_same_rollouts_and_advantages(result.rows, expected.rows)
    torch.testing.assert_close(weights(result), weights(expected), atol=2e-5, rtol=0)


@on_layouts("policy_full", "policy_lora")
def test_the_speed_ups_really_ran_in_the_runs_that_are_compared(many, one, scenario):
    ranks = [rank["work"] for rank in many(scenario).ranks]
    assert all(work["skipped"] > 0 and work["regrouped"] > 0 for work in ranks)
    assert all(work["packed"] > 1 for work in ranks)  # the first is the check
    assert not any(one(scenario).ranks[0]["work"].values())


@on_layouts("sampled_full", "policy_full")
def test_generation_gathers_a_whole_zero3_model_but_the_pass_for_signals_does_not(many, layout, scenario):
    is_gathered = max(many(scenario).ranks[0]["gathered"], default=0) > 10
    assert is_gathered == (layout[0] == "zero3" and scenario == "sampled_full")


@on_layouts("one_row")
def test_a_micro_batch_with_no_live_row_on_any_rank_takes_no_pass(many, one, layout, scenario):
    """Of a step's 12 rollouts, 8 are live. DeepSpeed needs a backward pass in every micro-batch."""
    config, ranks, _ = layout
    expected = 2 * (12 if config.startswith("zero") else 8) // ranks
    assert [rank["passes"] for rank in many(scenario).ranks] == [expected] * ranks
    torch.testing.assert_close(weights(many(scenario)), weights(one(scenario)), atol=2e-5, rtol=0)


@on_layouts("distill")
def test_a_sharded_teacher_gives_the_weights_of_one_process(many, one, layout, scenario):
    assert many(scenario).ranks[0]["teacher_units"] == (3 if layout[0] == "fsdp2" else 0)  # two layers, and the rest
    torch.testing.assert_close(weights(many(scenario)), weights(one(scenario)), atol=2e-5, rtol=0)


@on_layouts("crash", "wrong_on_one_rank")
def test_all_ranks_fall_back_if_packing_fails_its_check(many, one, scenario):
    assert [rank["work"]["packed"] for rank in many(scenario).ranks] == [1] * len(many(scenario).ranks)
    torch.testing.assert_close(weights(many(scenario)), weights(one("policy_full")), atol=2e-5, rtol=0)


@on_layouts("fixed_full")
def test_each_rank_embeds_only_its_own_rollouts_in_groups_with_signal(many, scenario):
    ranks = many(scenario).ranks
    share = len(TEXTS) // len(ranks)
    assert [rank["embedded"] for rank in ranks] == [2 * TEXTS[:8][i : i + share] for i in range(0, len(TEXTS), share)]


@on_layouts("sampled_full", "sampled_lora", "vllm_full", "vllm_lora")
def test_sampled_rollouts_get_the_advantages_of_a_plain_recomputation(many, scenario):
    result, tokenizer = many(scenario), tiny.tokenizer()
    loader = AutoPeftModelForCausalLM if scenario.endswith("lora") else AutoModelForCausalLM
    policy, groups = loader.from_pretrained(result.folder / "checkpoint-1"), defaultdict(list)
    for _, prompt, completion, advantage in (row for row in result.rows if row[0] == 1):
        text = tokenizer.decode(
            completion[:-1] if completion[-1] in policy.generation_config.eos_token_id else completion
        )
        record = {"step": 0, "completion": completion, "text": text, "advantage": advantage}
        groups[prompt].append(record | plain_pass(policy, tokenizer.encode(prompt), completion, 1.0))
    assert [len(group) for group in groups.values()] == [4, 4, 4]
    for group in groups.values():
        expected = expected_advantages(group, total_steps=1, embedder="policy")
        assert [record["advantage"] for record in group] == pytest.approx(expected, abs=1e-3)


@on_layouts("resumed_full", "resumed_lora")
def test_a_resumed_run_ends_as_the_uninterrupted_one(many, scenario):
    resumed, whole = many(scenario), many(scenario.replace("resumed", "sampled"))
    assert_same_rollouts_and_advantages(resumed.rows, whole.rows[12:])
    torch.testing.assert_close(weights(resumed), weights(whole), atol=1e-6, rtol=0)


@on_layouts("reward_model_full", "reward_model_lora")
def test_the_reward_model_trains_as_on_one_process(many, one, scenario):
    result, expected = many(scenario), one(scenario)
    scores = [GatedProcessReward(run.folder).head_scores(["q", "q"], ["aa", "xxx"]) for run in (result, expected)]
    assert scores[1].abs().max() > 0.01
    torch.testing.assert_close(*scores, atol=1e-4, rtol=0)
    errors = [{k: v for k, v in run.ranks[0]["metrics"].items() if "mse" in k} for run in (result, expected)]
    assert errors[0] == pytest.approx(errors[1], abs=1e-4)
    assert errors[0]


@on_layouts("stream")
def test_a_stream_with_a_file_for_each_rank_gives_whole_groups(many, scenario):
    assert [row[1] for row in many(scenario).rows] == [prompt for prompt in tiny.prompts(6)["prompt"] for _ in range(4)]


@pytest.mark.parametrize("path", sorted(ROOT.glob("configs/accelerate/*.yaml")), ids=lambda path: path.name)
def test_accelerate_reads_each_config(path):
    assert (load_config_from_file(str(path)).num_machines > 1) == ("multi_node" in path.name)


@pytest.mark.examples
@pytest.mark.parametrize("config", ["fsdp2_multi_node", "zero3_multi_node"])
def test_the_slurm_script_trains_and_resumes_on_two_nodes(model, tmp_path, config):
    """Shell scripts stand in for Slurm, and start both nodes on this machine."""
    stand_ins = {
        "scontrol": "printf '127.0.0.1\\n127.0.0.1\\n'",
        "srun": 'shift; SLURM_NODEID=1 "$@" & SLURM_NODEID=0 "$@" && wait $!',
    }
    for name, body in stand_ins.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    (tmp_path / "sitecustomize.py").write_text(
        "import tests.startup.sitecustomize\n"
        "import os\nif 'LOCAL_RANK' in os.environ:\n    from tests import cpu_sharding\n    cpu_sharding.allow()\n"
    )
    in_float32 = tmp_path / "accelerate.yaml"
    in_float32.write_text((ROOT / f"configs/accelerate/{config}.yaml").read_text().replace("bf16", "'no'"))
    env = ON_LOOPBACK | {
        "PATH": os.pathsep.join([str(tmp_path), os.path.dirname(sys.executable), os.environ["PATH"]]),
        "PYTHONPATH": os.pathsep.join([str(tmp_path), str(ROOT)]),
        "ACCELERATE_CONFIG": str(in_float32),
        "CUDA_VISIBLE_DEVICES": "",
        "MAIN_PORT": str(free_port()),
        "SLURM_JOB_NODELIST": "node[1-2]",
        "SLURM_NNODES": "2",
        "SLURM_GPUS_ON_NODE": "1",
        "TORCHDYNAMO_DISABLE": "1",
    }
    settings = tiny.settings(tmp_path / "out", use_cpu=False, per_device_train_batch_size=2, save_strategy="steps")
    settings |= {"model_name_or_path": model, "dataset_name": "number_sets", "method": "ears", "save_steps": 1}
    (tmp_path / "run.yaml").write_text(json.dumps(settings | {"reward_funcs": ["tests.tiny.token_reward"]}))
    submit = ["bash", "scripts/train.slurm", "--config", tmp_path / "run.yaml"]

    assert "starts at step 0" in run(*submit, env=env)
    whole = load_file(tmp_path / "out/model.safetensors")
    assert len(list(tmp_path.glob("out/checkpoint-3/rng_state_*"))) == 2
    assert any(tmp_path.glob("out/checkpoint-3/" + ("pytorch_model_fsdp_0" if "fsdp" in config else "global_step3")))
    (tmp_path / "out/checkpoint-3/trainer_state.json").unlink()
    assert "Passing over" in run(*submit, env=env)
    torch.testing.assert_close(load_file(tmp_path / "out/model.safetensors"), whole, atol=1e-6, rtol=0)
    assert not torch.equal(whole["model.norm.weight"], load_file(f"{model}/model.safetensors")["model.norm.weight"])
