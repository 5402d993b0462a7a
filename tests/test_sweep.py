"""Sweeps with real processes, and comparing what they made."""

import json
import random
import sys

import numpy as np
import pytest
import yaml

from trl_shaping.cli import main, train
from trl_shaping.evaluation.comparison import columns_of, summarise
from trl_shaping.rewards import math_correctness_reward
from trl_shaping.tasks import load_task
from trl_shaping.tasks.worked import careless_items

from . import tiny
from .files import write_jsonl
from .processes import ON_LOOPBACK, error_of, free_port, run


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


def test_a_sweep_carries_on_past_a_failure_skips_what_is_finished_and_is_compared(sweep, tmp_path, capsys):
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
    assert "ears_alpha=-1/seed-1" in output.err
    assert "| ears ears_alpha=0.25 | 2     | 0.0 ± 0.0 | +0.0" in output.out
    assert ("task: f1" in output.out, "k_eff" in output.out, (tmp_path / "plot.png").exists()) == (True,) * 3
    main(["compare", *(str(tmp_path / f"out/{name}/seed-1/eval") for name in ("base", "grpo"))])
    assert "+0.0 to +0.0" in capsys.readouterr().out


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
    run(sys.executable, "-m", "trl_shaping", *sweep(), *flags, env=ON_LOOPBACK)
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


def test_a_global_batch_sets_the_accumulation(config, capsys):
    args = train.build_trainer(config(global_batch_size=20)).args
    assert (args.per_device_train_batch_size, args.gradient_accumulation_steps) == (5, 4)
    assert "Set either" in error_of(["train", *config(global_batch_size=16, gradient_accumulation_steps=2)], capsys)


class TestComparing:
    def test_columns_by_hand(self):
        questions = [{"gold": "A, B", "answers": ["A, B", "A", None, "B, C"], "correct": [True, False, False, False]}]
        metrics = dict.fromkeys(["exact_match", "f1", "pass@2"])
        columns = columns_of({"questions": {"t": questions}, "tasks": {"t": {"metrics": metrics}}})
        assert [values[0][0] for values in columns.values()] == pytest.approx([0.25, (1 + 2 / 3 + 0.5) / 4, 0.5])

    def test_pairing_takes_out_the_questions_difficulty(self):
        difficulty = np.random.default_rng(0).random(200) * 0.8
        baseline = {seed: [difficulty] for seed in (1, 2, 3, 4)}
        summary = summarise({seed: [difficulty + gain] for seed, gain in {1: 0.01, 2: 0.02, 3: 0.03}.items()}, baseline)
        assert (summary.seeds, summary.spread, summary.difference) == pytest.approx((3, 0.01, 0.02))
        assert summary.over_questions == pytest.approx((0.02, 0.02))
        assert summary.over_seeds == pytest.approx((0.02 - 0.02484, 0.02 + 0.02484), abs=1e-5)  # t is 4.303

    def test_the_interval_over_questions_is_near_the_normal_one(self):
        own, baseline = {0: [np.array([1.0, 0] * 200)]}, {0: [np.zeros(400)]}
        assert summarise(own, baseline).over_questions == pytest.approx((0.451, 0.549), abs=0.005)

    def test_different_questions_are_refused(self, tmp_path, capsys):
        for name in "ab":
            (tmp_path / name).mkdir()
            results = {"format_version": 1, "questions": {"t": [{"question": name, "gold": "1"}]}}
            (tmp_path / name / "results.json").write_text(json.dumps(results))
        assert "different questions of t" in error_of(["compare", str(tmp_path / "a"), str(tmp_path / "b")], capsys)


class TestTheStudysTasks:
    @pytest.mark.parametrize(("task", "sizes"), [("sums", (1240, 300)), ("number_sets_hard", (8000, 500))])
    def test_the_splits_share_no_question(self, task, sizes):
        train, test = (set(load_task(task, split, chat=False)["prompt"]) for split in ("train", "test"))
        assert (len(train), len(test), train & test) == (*sizes, set())

    def test_sums_has_right_golds_and_several_routes(self):
        rows = load_task("sums", "test")[:]
        terms = [
            prompt[0]["content"].removeprefix("What is ").partition("?")[0].split("+") for prompt in rows["prompt"]
        ]
        totals = [f"Answer: {sum(map(int, row))}" for row in terms]
        assert set(math_correctness_reward(rows["prompt"], totals, answer=rows["answer"])) == {1}
        distinct = [(row, trace) for row, trace in zip(terms, rows["reasoning"], strict=True) if len(set(row)) == 3]
        assert {row.index(trace.partition("+")[0]) for row, trace in distinct} == {0, 1, 2}

    def test_careless_sums_are_wrong_as_often_as_misses_and_slips_make_them(self):
        pairs = zip(careless_items("sums", random.Random(0)), load_task("sums")["answer"][:] * 16, strict=True)
        assert np.mean([item.answer == gold for item, gold in pairs]) == pytest.approx(
            0.6 * (0.9**2 + 0.1**2 / 2), abs=0.02
        )
