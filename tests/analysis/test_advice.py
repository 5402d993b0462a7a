"""The rule that turns stored scores into advice, on scores that are written by hand."""

import pandas as pd
import pytest

from trl_shaping.analysis import advice
from trl_shaping.analysis.scorecards import COLUMNS, write_scores


def write(path, seeds, gains):
    """Each method is this far from GRPO in (accuracy, distinct answers), on every seed."""
    rows = [
        dict.fromkeys(COLUMNS, 0) | {"method": method, "task": task, "seed": seed, "accuracy": right, "distinct": kept}
        for task, by_method in gains.items()
        for method, (right, kept) in {"start": (-40, 9), "grpo": (0, 0), **by_method}.items()
        for seed in seeds
    ]
    write_scores(path, pd.DataFrame(rows))
    return path


@pytest.fixture
def stored(tmp_path, monkeypatch):
    many_right = {"lucky": (0, 5), "sound": (0, 3), "costly": (-3, 4), "risky": (-2, 2), "worse": (0, -1)}
    study = write(tmp_path / "study.csv", [1, 2], {"many_right": many_right, "rare_success": {"risky": (-9, 0)}})
    retest = write(tmp_path / "retest.csv", [3, 4, 5], {"many_right": {"lucky": (0, 0), "sound": (0, 1)}})
    monkeypatch.setattr(advice, "STUDY", study)
    monkeypatch.setattr(advice, "RETEST", retest)


def test_a_retest_overrules_the_study_and_harm_elsewhere_is_named(stored):
    assert advice.advice_for("many_right")[1:] == [
        "sound: +1.0 [+1.0, +1.0] in distinct right answers in 16 on the task many_right, 3 seeds",
        "risky: +2.0 [+2.0, +2.0] in distinct right answers in 16 on the task many_right, 2 seeds. "
        "It lost accuracy on rare_success",
    ]
    assert advice.advice_for("rare_success") == ["No method beat GRPO on the task rare_success."]
