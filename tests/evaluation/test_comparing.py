import json

import numpy as np
import pytest

from tests.files import write_jsonl
from tests.processes import error_of
from trl_shaping.cli import main
from trl_shaping.evaluation import compare, evaluate
from trl_shaping.evaluation.differences import columns_of, summarise


@pytest.fixture
def evaluated(tmp_path):
    """Scores a file in which so many of four answers are right."""

    def evaluated(folder, right):
        rows = [{"prompt": f"q{i}", "answer": 1, "completion": f"Answer: {int(i < right)}"} for i in range(4)]
        return evaluate(completions=write_jsonl(tmp_path / "task.jsonl", rows), output_dir=tmp_path / folder)

    return evaluated


def differences(table):
    return list(table["difference"].fillna(0))


def test_evaluate_returns_each_metric_with_its_interval(evaluated):
    (row,) = evaluated("out", 3).to_dict("records")
    interval = {"low": pytest.approx(0.3006, abs=1e-4), "high": pytest.approx(0.9544, abs=1e-4)}  # Wilson's
    assert row == {"task": "task", "metric": "pass@1", "value": 0.75, **interval}


def test_evaluations_are_given_as_folders_or_tables_and_grpo_is_the_baseline(evaluated, tmp_path, capsys):
    ears, grpo = evaluated("ears/eval", 3), evaluated("grpo/eval", 1)
    folders = [tmp_path / "ears/eval", tmp_path / "grpo/eval"]
    for sources in (folders, [ears, grpo], {"mine": ears, "grpo": folders[1]}):
        assert differences(compare(sources)) == [0.5, 0]
    assert differences(compare(folders, baseline="ears")) == differences(compare({"a": ears, "b": grpo})) == [0, -0.5]
    with pytest.raises(ValueError, match="Did you mean 'mine'"):
        compare({"mine": ears, "grpo": grpo}, baseline="mien")
    with pytest.raises(ValueError, match="Did you mean 'metrics'"):
        compare(folders, metric="f1")
    main(["compare", *map(str, folders)])  # the command compares with the first folder
    assert "| -50.0" in capsys.readouterr().out


def test_a_sweeps_folder_is_paired_by_seed(evaluated, tmp_path):
    for label, seed, right in (("grpo", 1, 0), ("grpo", 2, 2), ("ears", 1, 1), ("ears", 2, 3)):
        evaluated(f"sweep/method={label}/seed-{seed}/eval", right)
    row = compare(tmp_path / "sweep").set_index("setting").loc["method=ears"]
    assert list(row[["seeds", "score", "difference", "seeds_low", "seeds_high"]]) == [2, 0.5, 0.25, 0.25, 0.25]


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
        setting, baseline = {0: [np.array([1.0, 0] * 200)]}, {0: [np.zeros(400)]}
        assert summarise(setting, baseline).over_questions == pytest.approx((0.451, 0.549), abs=0.005)

    def test_different_questions_are_refused(self, tmp_path, capsys):
        for name in "ab":
            (tmp_path / name).mkdir()
            results = {"format_version": 1, "questions": {"t": [{"question": name, "gold": "1"}]}}
            (tmp_path / name / "results.json").write_text(json.dumps(results))
        assert "different questions of t" in error_of(["compare", str(tmp_path / "a"), str(tmp_path / "b")], capsys)
