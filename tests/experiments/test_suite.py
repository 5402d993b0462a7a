"""The scorecard: its rows, its fairness, and `diagnose` on its real runs."""

import json
from dataclasses import dataclass

import pytest
import torch

from tests.processes import error_of
from trl_shaping.analysis import diagnose, read_rollouts, read_scorecard
from trl_shaping.cli import main
from trl_shaping.experiments import scorecard
from trl_shaping.experiments.suite.candidates import build_candidate
from trl_shaping.experiments.suite.starts import ready_start
from trl_shaping.experiments.suite.trials import trial_scores
from trl_shaping.methods import VANE, CountBonus, ShapingMethod
from trl_shaping.tasks.toy_tasks import NUMBERS, SINGLE_TURN, SuiteTask


@dataclass(frozen=True)
class Scaled(ShapingMethod):
    factor: float = 1.0

    def shape_advantages(self, groups, advantages):
        return self.factor * advantages


@pytest.mark.parametrize(
    ("entry", "label"),
    [
        ("{name: vane, balance: 0.5}", "vane"),
        (VANE(balance=1), "vane(balance=1)"),
        ("[maxrl, {name: repeat_penalty, strength: 0.5}]", "maxrl + repeat_penalty(strength=0.5)"),
        ("{method: explore, dynamic_sampling: true, tasks: many_right}", "explore, dynamic_sampling=True"),
        ({"process_reward": 0.5}, "grpo, process_reward=0.5"),
        (Scaled(2), "Scaled(factor=2)"),
    ],
)
def test_a_row_is_labelled_by_all_that_is_not_a_default(entry, label):
    assert build_candidate(entry).label == label


def test_a_secret_stays_out_of_the_label():
    assert "hf_abc" not in build_candidate({"hub_token": "hf_abc"}).label


def test_each_run_gets_its_own_copy_of_a_method():
    candidate = build_candidate([CountBonus(), VANE(), Scaled()])
    candidate.fresh_methods()[0].counts["seen"] = 1
    assert (candidate.fresh_methods()[0].counts, candidate.fresh_methods()[1].embedding_model) == ({}, "policy")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--method", "maxlr"], "Did you mean 'maxrl'"),
        (["--method", "{method: ears, learning_rate: 1}"], "learning_rate_factor instead"),
        (["--method", "{max_steps: 500}"], "The suite sets max_steps itself"),
        (["--method", "{dynamic_samplng: true}"], "Did you mean 'dynamic_sampling'"),
        (["--method", "[vane, maxrl]"], "VANE has no meaning before MaxRL"),
        (["--method", "{name: pods, keep: 9}"], "cannot keep 9"),
        (["--method", "{process_reward: 1}", "--tasks", "many_right"], "runs only on unsound_reasoning"),
        (["--tasks", "many_rihgt"], "Did you mean 'many_right'"),
        (["--seeds", "-1"], "seed must be"),
        (["--jobs", "0"], "jobs must be"),
    ],
)
def test_a_mistake_is_named_before_anything_is_written(tmp_path, capsys, flags, cause):
    assert cause in error_of(["scorecard", "--output_dir", str(tmp_path / "card"), *flags], capsys)
    assert not (tmp_path / "card").exists()


@pytest.fixture(scope="module")
def grpo(tmp_path_factory):
    folder = tmp_path_factory.mktemp("suite")
    return folder, scorecard(output_dir=folder, seeds=1, jobs=1, log_rollouts=True)


@pytest.mark.examples
@pytest.mark.xdist_group("scorecard")
@pytest.mark.parametrize(
    ("task", "trouble"),
    {
        **{task.name: task.name for task in SINGLE_TURN},
        "many_right": "shrinking_diversity",
        "needless_length": "growing_length",
    }.items(),
)
def test_diagnose_names_each_tasks_trouble_first(grpo, task, trouble):
    assert diagnose(grpo[0] / task / "grpo/seed-1").troubles[0] == trouble


@pytest.mark.examples
def test_diagnose_names_nothing_on_a_healthy_run(tmp_path):
    class Healthy(SuiteTask):
        name, batches, learning_rate = "healthy", 20, 1e-3

        def draw_word(self, word, place, rng):
            right = rng.choice(NUMBERS)
            return [right], dict.fromkeys(NUMBERS, 0.035) | {right: 0.615}

    task = Healthy(1)
    scores = trial_scores(task, ready_start(task, tmp_path / "start"), build_candidate("grpo"), tmp_path / "run", True)
    diagnosis = diagnose(tmp_path / "run")
    assert scores["accuracy"] > 60  # from 38
    assert (diagnosis.troubles, diagnosis.headline[:20]) == ([], "No trouble was found")


@pytest.mark.examples
@pytest.mark.xdist_group("scorecard")
def test_own_methods_and_dynamic_sampling_are_compared_alike_in_worker_processes(grpo, capsys):
    class Unchanged(ShapingMethod):  # as in a notebook, a worker cannot import it
        def shape_advantages(self, groups, advantages):
            return advantages.clone()

    (folder, before), threads = grpo, torch.get_num_threads()
    keys = {"output_dir": folder, "seeds": [1], "tasks": ["unsound_reasoning"]}
    record = folder / "unsound_reasoning/grpo/seed-1/run.json"
    written = record.stat().st_mtime_ns
    card = scorecard(method=[Unchanged, {"dynamic_sampling": True}], jobs=2, log_rollouts=True, **keys)
    _, plain, mine, dynamic = card.scores.to_dict("records")
    assert record.stat().st_mtime_ns == written
    assert (mine["method"], mine["rollouts"], plain["rollouts"]) == ("Unchanged", 5120, 5120)
    assert mine["sound"] == pytest.approx(plain["sound"], abs=2)
    log = read_rollouts(folder / "unsound_reasoning/grpo_dynamic_sampling_true/seed-1")
    assert 5120 - 3 * 128 < len(log) == dynamic["rollouts"] <= 5120
    assert log["step"].nunique() < 30

    Unchanged.shape_advantages = lambda self, groups, advantages: -advantages
    card = scorecard(method=[Unchanged, {"process_reward": 0.5}], jobs=1, **keys)
    assert card.table("accuracy").loc[("unsound_reasoning", "Unchanged"), "difference"] < -50
    assert card.table().loc[("unsound_reasoning", "grpo, process_reward=0.5"), "difference"] != 0  # its size is noisy
    record = json.loads((folder / "unsound_reasoning/grpo_process_reward_0.5/seed-1/run.json").read_text())
    assert record["reward_weights"] == {"correctness_reward": 1, "gated_process_reward": 0.5}
    assert len(read_scorecard(folder / "scores.csv").scores) == len(before.scores) + 3
    assert torch.get_num_threads() == threads

    main(["scorecard", "--output_dir", str(folder), "--seeds", "1"])
    assert capsys.readouterr().out.endswith(f"The picture is {folder / 'scorecard.png'}\n")
    assert (folder / "scorecard.png").stat().st_size > 10_000
