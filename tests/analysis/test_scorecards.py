"""The scorecard's arithmetic and file, and what the committed study must hold."""

import pandas as pd
import pytest

from tests.processes import ROOT
from trl_shaping._utils.yaml_text import read_config
from trl_shaping.analysis import Scorecard, read_scorecard
from trl_shaping.analysis.scorecards import COLUMNS, STUDY, verdict_of, write_scores
from trl_shaping.experiments.suite.candidates import build_candidate
from trl_shaping.experiments.suite.scoring import ScorecardArguments
from trl_shaping.experiments.suite.trials import BATCH
from trl_shaping.methods.registry import BY_NAME, describe
from trl_shaping.tasks.toy_tasks import SUITE

ODD = 'NA(text=$x^$, "y")'


@pytest.fixture
def scores():
    lengths = {"grpo": {1: 10, 2: 20, 3: 30, 4: 40}, ODD: {3: 24, 2: 15, 1: 6, 9: 15}, "NA": {1: 11}}
    rows = [
        {"method": method, "task": "needless_length", "seed": seed, "length": length, "accuracy": 90}
        for method, by_seed in lengths.items()
        for seed, length in by_seed.items()
    ]
    return pd.DataFrame(rows, columns=COLUMNS)


def test_differences_are_paired_on_the_seeds_that_both_have(scores):
    card = Scorecard(scores)
    margin = 4.3027 / 3**0.5  # Student's t for two degrees of freedom, and differences with a std of 1
    row = card.table().loc["needless_length", ODD]
    assert row.tolist() == pytest.approx([15, -5, -5 - margin, -5 + margin, 4], abs=1e-3)
    assert [verdict_of(task, row["low"], row["high"]) for task in ("needless_length", "many_right")] == [1, -1]
    assert "-5.0 [-7.5, -2.5]" in str(card)
    assert str(card).splitlines()[3].split() == ["NA", "11.0", "+1.0", "+0.0", "1"]  # one seed gives no interval
    figure = card.plot()
    figure.draw_without_rendering()
    assert [label.get_text() for label in figure.axes[0].get_yticklabels()] == [ODD, "NA"]


def test_the_file_reads_back_also_as_a_spreadsheet_saves_it(scores, tmp_path):
    write_scores(file := tmp_path / "scores.csv", scores)
    file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n,,,\r\n"))
    pd.testing.assert_frame_equal(read_scorecard(file).scores, scores, check_dtype=False)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        (",1\n", ",2\n", "format version 2"),
        ("seed", "run", "needs a column 'seed'"),
        (",90,", ",high,", "a row with text"),
        (",1\n", ",1\nTotal,,,10\n", "a row with text or a gap"),
        ("needless_length,2", "needless_length,1", "two rows for grpo, needless_length, 1"),
        ("needless_length", "length", "Unknown task"),
    ],
)
def test_a_damaged_file_is_refused_with_its_cause(scores, tmp_path, old, new, cause):
    write_scores(file := tmp_path / "scores.csv", scores)
    file.write_text(file.read_text().replace(old, new))
    with pytest.raises(ValueError, match=cause):
        read_scorecard(file)


class TestTheStudy:
    @pytest.mark.parametrize("name", ["study", "retest", "agents"])
    def test_the_scores_are_those_that_the_config_plans_at_equal_budgets(self, name):
        config = read_config(ROOT / f"configs/{name}.yaml")
        candidates, seeds = map(build_candidate, ["grpo", *config["method"]]), config.get("seeds", range(1, 6))
        scores = read_scorecard(STUDY.with_stem(name)).scores.query("method != 'start'")
        tasks = set(config.get("tasks", ScorecardArguments().tasks))
        planned = {(row.label, task, seed) for row in candidates for task in tasks & set(row.tasks) for seed in seeds}
        assert set(zip(scores["method"], scores["task"], scores["seed"], strict=True)) == planned
        unspent = scores["task"].map(lambda task: BATCH * SUITE[task].batches) - scores["rollouts"]
        assert unspent.between(0, 2 * BATCH * scores["method"].str.contains("dynamic")).all()

    def test_it_has_every_method_that_needs_no_turns_or_teacher_on_every_task(self):
        candidates = map(build_candidate, ["grpo", *read_config(ROOT / "configs/study.yaml")["method"]])
        on_all = [method for row in candidates if len(row.tasks) == len(SUITE) for method in row.methods]
        assert {describe(method)["name"] for method in on_all} == set(BY_NAME) - {"gigpo", "distill"}

    @pytest.mark.parametrize("task", ScorecardArguments().tasks)
    def test_no_other_learning_rate_is_clearly_a_point_more_accurate_for_grpo(self, task):
        gains = read_scorecard().table("accuracy").loc[task, "low"].filter(regex=r"^grpo, learning_rate_factor=")
        assert len(gains) >= 2
        assert gains.max() < 1
