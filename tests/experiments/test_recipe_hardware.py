"""By arithmetic, each recipe fits the hardware that it names. Sizes are in GB."""

import re

import pytest

from tests.experiments.test_recipes import CONFIGS, ROWS, job_in, parsed, runs_of
from tests.processes import ROOT

BILLIONS = {  # of parameters
    "Qwen/Qwen2.5-7B": 7.62,
    "Qwen/Qwen2.5-7B-Instruct": 7.62,
    "Qwen/Qwen2.5-Math-7B": 7.62,
    "Qwen/Qwen2.5-Math-1.5B": 1.54,
    "Qwen/Qwen2.5-14B": 14.77,
    "meta-llama/Llama-3.1-8B-Instruct": 8.03,
    "Qwen/Qwen3-Embedding-0.6B": 0.6,
}
ACTIVATIONS, LEAST_CACHE = 16, 6
HARDWARE = re.compile(r"^# Hardware: (?:a CPU|(\d) GPUs? of (\d+) GB(?:, with accelerate/(\w+)\.yaml)?)\.$", re.M)
RECIPES = [path for path in sorted(ROOT.glob("configs/**/*.yaml")) if path.parent.name != "accelerate"]


def hardware(path):
    count, size, launcher = HARDWARE.search(path.read_text(encoding="utf-8")).groups()
    return int(count or 0), int(size or 0), launcher


def faults(settings, gpus, size, launcher):
    weights, shards = BILLIONS[settings["model_name_or_path"]], gpus if launcher in ("fsdp2", "zero3") else 1
    # Float32 weights, gradients and Adam's two moments. ZeRO keeps a copy in half precision too.
    needed = ACTIVATIONS + weights * (4 if settings["use_peft"] else 18) / shards
    accumulation = settings["accelerator_config"].gradient_accumulation_kwargs or {}
    if launcher == "fsdp2" and not settings["use_peft"] and not accumulation.get("sync_each_batch"):
        needed += weights * 4  # the whole gradient, from the first micro-batch of a step to the last
    if settings.get("beta"):
        needed += weights * 4 / shards
    if settings.get("use_vllm"):
        needed += (share := settings["vllm_gpu_memory_utilization"] * size)
        if weights * 2 / settings["vllm_tensor_parallel_size"] + LEAST_CACHE > share:
            yield "vLLM's share is too small"
    elif "num_generations" in settings:
        needed += weights * 2  # ZeRO-3 gathers the model once for each generation
        if launcher == "fsdp2":
            yield "FSDP gathers the model for every token"
    if "vane" in settings.get("method", ()):
        needed += BILLIONS[settings["vane_embedding_model"]] * 4
    for reward in (entry for entry in settings.get("reward_funcs", ()) if "model_name_or_path" in entry):
        needed += weights * (4 if reward.get("dtype") == "float32" else 2)
    if needed > size:
        yield "a GPU is too small"


def test_every_recipe_names_its_hardware_and_a_papers_files_agree():
    named = {path: hardware(path) for path in RECIPES}
    for paper in ROWS:
        assert len({machine for path, machine in named.items() if path.parent.name == paper}) == 1


@pytest.mark.parametrize("paper", ROWS)
def test_every_training_job_of_a_paper_fits(paper):
    jobs = {job.folder: job for run in runs_of(paper) for job in run.jobs if job.command not in ("eval", "traces")}
    machine = hardware(ROOT / f"configs/papers/{paper}/common.yaml")
    assert len(jobs) > 30
    assert [(folder, fault) for folder, job in jobs.items() for fault in faults(parsed(job), *machine)] == []


@pytest.mark.parametrize("path", [path for path in CONFIGS if hardware(path)[2]], ids=lambda path: path.name)
def test_every_step_of_the_process_reward_fits(path):
    assert list(faults(parsed(job_in(path)), *hardware(path))) == []


def test_the_arithmetic_finds_layouts_that_cannot_work():
    ears, vane = (parsed(job_in(ROOT / f"configs/papers/{paper}/train.yaml")) for paper in ("ears", "vane"))
    assert list(faults(ears, 8, 80, "ddp")) == ["a GPU is too small"]
    assert "FSDP gathers the model for every token" in faults(ears, 8, 80, "fsdp2")
    assert list(faults(vane | {"model_name_or_path": "Qwen/Qwen2.5-14B"}, 8, 80, "fsdp2")) == [
        "vLLM's share is too small"
    ]
    large = vane | {"model_name_or_path": "Qwen/Qwen2.5-14B", "vllm_tensor_parallel_size": 2}
    assert list(faults(large, 8, 80, "fsdp2")) == []
    assert list(faults(large | {"accelerator_config": ears["accelerator_config"]}, 8, 80, "fsdp2")) == [
        "a GPU is too small"
    ]


def test_the_docs_launch_each_recipe_as_it_says():
    text = "".join(page.read_text(encoding="utf-8") for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")))
    commands = re.findall(
        r"^((?:accelerate launch|trl-shaping sweep).* --config (configs/\S+).*)", text.replace("\\\n", ""), re.M
    )
    assert len(commands) >= 3
    for command, recipe in commands:
        launcher = hardware(ROOT / recipe)[2]
        assert not launcher or "--dry_run" in command or f"configs/accelerate/{launcher}.yaml" in command
