"""The papers' recipes: every job parses with the papers' settings, and every method trains."""

import importlib
import json
import re
from functools import cache
from types import SimpleNamespace

import pytest

from tests.files import write_jsonl
from tests.processes import ROOT
from trl_shaping._utils.settings import load_settings
from trl_shaping._utils.yaml_text import read_config
from trl_shaping.cli import COMMANDS
from trl_shaping.experiments import sft, train
from trl_shaping.experiments.running import training_settings
from trl_shaping.methods import ClipCov, EntAdv, KLCov
from trl_shaping.methods.registry import method_entry
from trl_shaping.runs.sweep_plan import Job, read_plan

pytestmark = pytest.mark.slow

ROWS = {
    "ears": {"table1": 24, "table2": 8, "table3": 5, "figure4": 4},
    "vane": {
        "table1": 13,
        "table2": 8,
        "table5": 6,
        "table6": 5,
        "table7": 12,
        "table8": 3,
        "table9": 13,
        "figure7": 3,
    },
}
CONFIGS = [path for name in ("process_reward", "smollm2") for path in sorted(ROOT.glob(f"configs/{name}/*.yaml"))]


@cache
def plan_of(name):
    return read_plan(ROOT / f"configs/{name}.yaml", {"seeds": [1]})


def runs_of(paper):
    return {run.folder: run for table in ROWS[paper] for run in plan_of(f"papers/{paper}/{table}").runs}.values()


def job_of(run, command):
    return next((job for job in run.jobs if job.command == command and job.folder.is_relative_to(run.folder)), None)


def job_in(path):
    command = re.search(r"^# Command: (.*)\.$", path.read_text(encoding="utf-8"), re.MULTILINE)[1]
    return Job(command, read_config(path))


def parsed(job):
    types = importlib.import_module(f"trl_shaping.{COMMANDS[job.command][1].module}").SETTINGS
    trains = job.command in ("train", "sft", "reward-model")
    parts = (
        training_settings(types, job.config, {"overwrite_output_dir": True})
        if trains
        else load_settings(types, job.config, {})
    )
    return {key: value for part in parts for key, value in vars(part).items()}


def assert_has(settings, **expected):
    assert {key: settings[key] for key in expected} == expected


def test_each_table_has_its_rows_and_tables_agree_on_the_runs_that_they_share():
    found = {
        path.relative_to(ROOT / "configs/papers").with_suffix("").parts
        for path in ROOT.glob("configs/papers/*/*[0-9].yaml")
    }
    assert found == {(paper, table) for paper in ROWS for table in ROWS[paper]}
    jobs = {}
    for paper, table in found:
        runs = plan_of(f"papers/{paper}/{table}").runs
        assert len(runs) == ROWS[paper][table]
        assert all(jobs.setdefault(job.folder, job) == job for run in runs for job in run.jobs)


def test_the_ears_recipes_have_the_papers_settings():
    for run in runs_of("ears"):
        is_mctaco = "mctaco" in run.labels
        if job := job_of(run, "train"):
            settings = parsed(job)
            assert_has(settings, max_steps=3000, generation_batch_size=8, num_generations=8, temperature=0.9)
            assert_has(settings, max_completion_length=512, loss_type="grpo", use_bias_correction_kl=False)
            assert_has(settings, learning_rate=1e-6 if is_mctaco else 5e-7, beta=0.04 if is_mctaco else 0.02)
            assert_has(settings, ears_alpha=0.5, dataset_options={"split_by": "item"} if is_mctaco else {})
        if job := job_of(run, "sft"):
            settings = parsed(job)
            assert_has(
                settings,
                max_steps=4000,
                learning_rate=2e-4,
                per_device_train_batch_size=4,
                gradient_accumulation_steps=4,
            )
        assert job_of(run, "eval").config["trained_on"] == ("mctaco" if is_mctaco else "mmlu_multi")
    process = [
        job_of(run, "train").config for name in ("table2", "table3") for run in plan_of(f"papers/ears/{name}").runs
    ]
    assert {config.get("ears_decay", 2) for config in process} == {0, 0.5, 1, 2, float("inf")}
    varied = {
        key: {config["reward_funcs"][2][key] for config in process}
        for key in ("weight", "gate", "top_w", "aggregation")
    }
    assert_has(varied, weight={0.5, 1, 2}, gate={"set_correctness_reward", "off"}, top_w={1, 2, 3, 4})


def test_the_vane_recipes_have_the_papers_settings():
    methods = []
    for job in filter(None, (job_of(run, "train") for run in runs_of("vane"))):
        settings = parsed(job)
        is_dapo = settings["method"] == ["dapo"]
        assert_has(settings, generation_batch_size=2048, num_generations=8, num_train_epochs=8, learning_rate=1e-6)
        assert_has(
            settings, temperature=1, max_completion_length=2048, beta=0, entropy_coef=0, dataset_name="dapo_math"
        )
        assert_has(settings, use_vllm=True, vllm_importance_sampling_correction=False)
        assert_has(settings, epsilon=0.2 if is_dapo else 0.28, loss_type="dapo" if is_dapo else "grpo")
        methods.append(method_entry("vane", SimpleNamespace(**settings)).method)
    assert {method.intensity for method in methods} == {0.5, 1, 1.5, 2, 2.5, 3}
    assert {method.balance for method in methods} == {0, 0.1, 0.3, 0.5, 0.7, 0.9, 1}
    assert {method.embedding_model for method in methods} == {"Qwen/Qwen3-Embedding-0.6B"}
    assert (EntAdv(), ClipCov(), KLCov()) == (
        EntAdv(alpha=0.4, kappa=2),
        ClipCov(share=2e-3, low=1, high=5),
        KLCov(share=2e-3, coefficient=1),
    )
    for run in runs_of("vane"):
        assert_has(job_of(run, "eval").config, temperature=0.6, top_p=0.95, max_new_tokens=8192)


def test_every_other_job_parses():
    papers = [job for paper in ROWS for run in runs_of(paper) for job in run.jobs if job.folder != run.folder]
    jobs = {job.folder: job for job in papers}
    assert {job.command for job in jobs.values()} == {"train", "eval", "traces", "reward-model"}
    for job in jobs.values():
        assert parsed(job)["output_dir"].startswith("runs/")


@pytest.mark.parametrize("path", CONFIGS, ids=lambda path: path.name)
def test_committed_configs_parse(path):
    assert parsed(job_in(path))["output_dir"].startswith("runs/")


def one_of_each():
    runs = [(paper, run) for paper in ROWS for run in runs_of(paper) if run.labels[0] in ("qwen", "math-7b")]
    varied = (
        "ears_decay=inf",
        "gate=off",
        "aggregation=median",
        "entropy_coef=0.01",
        "vane_errors=reward",
        "vane_errors=ignore",
    )
    wanted = [
        (p, r) for p, r in runs if "mmlu-multi" not in r.labels and ("=" not in r.labels[-1] or r.labels[-1] in varied)
    ]
    return [pytest.param(paper, run, id=str(run.folder.parent)) for paper, run in wanted if "base" not in run.labels]


@pytest.mark.filterwarnings("ignore:With one update", "ignore:No completion")
@pytest.mark.parametrize(("paper", "run"), one_of_each())
def test_each_method_takes_two_steps_from_its_recipe(model, embedder, reward_model, vllm, tmp_path, paper, run):
    job = job_of(run, "train") or job_of(run, "sft")
    rows = [{"prompt": f"q{i}", "answer": "A" if paper == "ears" else "3"} for i in range(12)]
    config = job.config | {"model_name_or_path": model, "output_dir": str(tmp_path / "out"), "max_steps": 2}
    config |= {
        "dataset_name": str(write_jsonl(tmp_path / "data.jsonl", rows)),
        "dataset_options": {},
        "logging_steps": 1,
    }
    if job.command == "train":
        rewards = [r | {"model_name_or_path": reward_model} if "gate" in r else r for r in config["reward_funcs"]]
        config |= {
            "reward_funcs": [*rewards, "tests.tiny.token_reward"],
            "max_completion_length": 6,
            "global_batch_size": 8,
        }
        config |= {"vane_embedding_model": embedder} if config["method"] == "vane" else {}
        vllm(model, "colocate")
    (train if job.command == "train" else sft)(config)
    logs = json.loads((tmp_path / "out/trainer_state.json").read_text())["log_history"]
    assert [log["grad_norm"] > 0 for log in logs if "grad_norm" in log] == [True, True]
    used = json.loads((tmp_path / "out/run.json").read_text()).get("methods", [])
    assert {method["name"] for method in used} == {config.get("method")} - {None, "grpo", "dapo", "entropy_reg"}
