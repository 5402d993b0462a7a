"""Sweeps with real processes, and comparing what they made."""

import json

import pytest
import yaml

from tests import tiny
from tests.files import write_jsonl
from tests.processes import ON_LOOPBACK, error_of, free_port, python
from trl_shaping.cli import main
from trl_shaping.experiments.training import build_trainer


@pytest.fixture
def sweep(model, tmp_path):
    task = str(write_jsonl(tmp_path / "task.jsonl", [{"prompt": f"q{i}", "answer": "A, B"} for i in range(8)]))
    base = tiny.settings("unused", max_steps=1) | {"dataset_name": task, "reward_funcs": ["tests.tiny.token_reward"]}
    (tmp_path / "train.yaml").write_text(yaml.safe_dump(base | {"model_name_or_path": model}))

    def write(**overrides):
        config = {
            "output_dir": str(tmp_path / "out"),
            "train": "train.yaml",
            "eval": {"tasks": [task], "num_samples": 2, "max_new_tokens": 4},
            "seeds": [1, 2],
            "options": {"method": {"base": {"command": "none"}, "grpo": {}, "ears": {"method": "ears"}}},
            "grid": [{"method": ["base", "grpo"]}, {"method": "ears", "ears_alpha": [-1, 0.25]}],
        }
        (tmp_path / "sweep.yaml").write_text(yaml.safe_dump(config | overrides, sort_keys=False))
        return ["sweep", "--config", str(tmp_path / "sweep.yaml")]

    return write


@pytest.mark.slow
def test_a_sweep_carries_on_past_a_failure_skips_what_is_finished_and_is_compared(sweep, tmp_path, capsys, caplog):
    main([*sweep(), "--dry_run"])
    assert "8 run(s) in 14 job(s), of which 0 are finished" in capsys.readouterr().out
    assert not (tmp_path / "out").exists()

    with pytest.raises(SystemExit, match="1"):
        main([*sweep(), "--jobs", "2"])
    report = capsys.readouterr().err
    assert "2 job(s) failed" in report
    assert "ears_alpha=-1/seed-2: exit code 2: trl-shaping: error: EARS's alpha" in report
    record = json.loads((tmp_path / "out/ears/ears_alpha=0.25/seed-2/run.json").read_text())
    assert (record["config"]["seed"], record["methods"][0]["alpha"]) == (2, 0.25)

    times = {path: path.stat().st_mtime_ns for path in tmp_path.glob("out/**/*.json")}
    main([*sweep(), "--only", "grpo", "base"])
    with pytest.raises(SystemExit):
        main([*sweep(), "--only", "grpo", "--set", "{max_steps: 2}"])
    assert "made with another max_steps" in capsys.readouterr().err
    assert times == {path: path.stat().st_mtime_ns for path in tmp_path.glob("out/**/*.json")}

    main(["compare", str(tmp_path / "sweep.yaml"), "--training", "--plot", str(tmp_path / "plot.png")])
    output = capsys.readouterr()
    assert "ears_alpha=-1/seed-1" in caplog.text
    assert "| ears ears_alpha=0.25 | 2     | 0.0 ± 0.0 | +0.0" in output.out
    assert ("task: f1" in output.out, "k_eff" in output.out, (tmp_path / "plot.png").exists()) == (True,) * 3
    main(["compare", *(str(tmp_path / f"out/{name}/seed-1/eval") for name in ("base", "grpo"))])
    assert "+0.0 to +0.0" in capsys.readouterr().out


@pytest.mark.slow
def test_a_job_writes_its_log_in_utf8_whatever_the_terminal_takes(sweep, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "latin-1")
    settings = "{reward_funcs: [{name: tests.tiny.token_reward, label: √}]}"
    main([*sweep(eval={}), "--only", "grpo", "--seeds", "1", "--set", settings])
    assert "rewards/√/mean" in (tmp_path / "out/grpo/seed-1/sweep_job.log").read_text("utf-8")


def test_a_folder_that_no_sweep_made_is_left_alone(sweep, tmp_path, capsys):
    (tmp_path / "out/grpo/seed-1").mkdir(parents=True)
    (tmp_path / "out/grpo/seed-1/model.safetensors").write_text("mine")
    with pytest.raises(SystemExit):
        main([*sweep(), "--only", "grpo", "--seeds", "1"])
    assert "no sweep made it" in capsys.readouterr().err
    assert [path.read_text() for path in tmp_path.glob("out/grpo/seed-1/*")] == ["mine"]


@pytest.mark.slow
def test_a_sweep_through_accelerate_keeps_the_global_batch(sweep, tmp_path):
    launcher = f"--multi_gpu --num_processes 2 --main_process_ip 127.0.0.1 --main_process_port {free_port()}"
    flags = ["--only", "grpo", "--seeds", 1, "--set", "{global_batch_size: 4}", f"--accelerate_args={launcher}"]
    python("-m", "trl_shaping", *sweep(), *flags, env=ON_LOOPBACK)
    record = json.loads((tmp_path / "out/grpo/seed-1/run.json").read_text())
    assert (record["processes"], record["config"]["generation_batch_size"]) == (2, 4)
    assert (tmp_path / "out/grpo/seed-1/eval/results.json").exists()


@pytest.mark.parametrize(
    ("overrides", "flags", "message"),
    [
        ({"seed": 1}, [], "Did you mean 'seeds'?"),
        ({"grid": {"method": "eras"}}, [], "Did you mean 'ears'?"),
        ({"grid": {"beta": [0.1, 0.1]}}, [], "the same label"),
        ({"grid": []}, [], "has no grid"),
        ({"extends": "sweep.yaml"}, [], "extends itself"),
        ({"grid": {"seed": [1, 2]}}, [], "gives a seed too"),
        ({}, ["--set", "{seed: 7}", "--seeds", "1"], "either as seeds, or as seed in set"),
        ({}, ["--set", "{output_dir: elsewhere}"], "sets each run's output_dir itself"),
        ({}, ["--set", "{eval: {model_name_or_path: other}}"], "sets each run's model_name_or_path itself"),
        ({"grid": {"method": "grpo", "reward_funcs": "__main__.mine"}}, [], "Give the object itself"),
        ({}, ["--only", "gpro"], "Did you mean 'grpo'?"),
        ({}, ["--set", "{run_name: '${metod}'}"], "Did you mean 'method'?"),
        ({}, ["--set", "{needs: [teachers]}"], "Unknown step 'teachers'"),
        (
            {"steps": {"s": {"command": "sft", "output_dir": "x", "seed": "${seed}"}}},
            ["--set", "{needs: s}"],
            "Two jobs",
        ),
    ],
)
def test_a_mistake_stops_the_sweep_before_any_job(sweep, tmp_path, capsys, overrides, flags, message):
    assert message in error_of([*sweep(**overrides), *flags], capsys)
    assert not (tmp_path / "out").exists()


def test_a_global_batch_sets_the_accumulation(config, config_file, capsys):
    args = build_trainer(config_file(global_batch_size=20)).args
    assert (args.per_device_train_batch_size, args.gradient_accumulation_steps) == (5, 4)
    assert "Set either" in error_of(["train", *config(global_batch_size=16, gradient_accumulation_steps=2)], capsys)
