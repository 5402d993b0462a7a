"""A log is read one batch at a time, and `replay` still gives its whole table."""

import pickle
import shutil

import pandas as pd
import pyarrow.parquet as pq
import pytest

from tests import tiny
from trl_shaping import ShapedGRPOConfig, ShapedGRPOTrainer
from trl_shaping.analysis import curves, read_rollouts, replay, replaying
from trl_shaping.methods import CountBonus


@pytest.fixture
def run(build, tmp_path):
    more = {"methods": [CountBonus()], "answer_extractor": tiny.parity_answer, "train_dataset": tiny.prompts(2)}
    build(ShapedGRPOTrainer, ShapedGRPOConfig, settings={"log_rollouts": True}, **more).train()
    return tmp_path


def test_texts_are_not_read_where_nothing_needs_them(run, monkeypatch):
    asked, read = set(), pq.ParquetFile.read
    monkeypatch.setattr(pq.ParquetFile, "read", lambda file, names, **more: asked.update(names) or read(file, names))
    replay(run, {"maxrl": "maxrl"}), curves(run)
    assert "reward" in asked
    assert "completion" not in asked


@pytest.mark.parametrize("small_log", [0, 1e9])
def test_the_table_is_the_same_when_it_is_saved_pickled_or_used(run, monkeypatch, small_log):
    monkeypatch.setattr(replaying, "_SMALL_LOG", small_log)
    result = replay(run, {"own": "own"})
    result.save(run / "saved.parquet")
    pickled, logged = pickle.dumps(result), read_rollouts(run)
    shutil.rmtree(run / "rollouts")
    for table in (pd.read_parquet(run / "saved.parquet"), pickle.loads(pickled).rollouts, result.rollouts):
        pd.testing.assert_frame_equal(table[logged.columns], logged)
        assert list(table["advantage/own"]) == pytest.approx(list(logged["advantage"]), abs=1e-6)


def test_a_large_log_that_has_changed_is_not_joined_to_old_advantages(run, monkeypatch):
    monkeypatch.setattr(replaying, "_SMALL_LOG", 0)
    result, (first, second, _) = replay(run), sorted((run / "rollouts").iterdir())
    shutil.copy(first, second)
    with pytest.raises(ValueError, match="has changed since it was opened"):
        result.rollouts  # noqa: B018


def test_one_stateful_method_under_two_labels_does_not_count_twice(run):
    result = replay(run, dict.fromkeys("ab", CountBonus()))
    assert list(result.summary["max_change"]) == pytest.approx([0, 0], abs=1e-6)
