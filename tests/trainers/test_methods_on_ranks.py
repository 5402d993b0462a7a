import json
from collections import Counter

import pandas as pd
import pytest

from tests import method_worker
from tests.processes import on_ranks
from tests.same_update import assert_same_update
from trl_shaping.analysis import read_rollouts, replay

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("name", method_worker.RUNS)]


@pytest.fixture(scope="module")
def folders(model, tmp_path_factory):
    one, two = map(tmp_path_factory.mktemp, ("one", "two"))
    method_worker.main(model, one)
    on_ranks(2, "-m", "tests.method_worker", model, two)
    return one, two


def test_two_ranks_give_the_advantages_metrics_and_update_of_one(folders, name):
    one, two = (folder / name for folder in folders)
    logs = [read_rollouts(run).drop(columns="embedding_products", errors="ignore") for run in (one, two)]
    pd.testing.assert_frame_equal(*logs, atol=1e-4)
    assert (logs[0]["advantage"] - logs[0]["plain_advantage"]).abs().max() > 0.05 or name == "zvp"

    alone, *ranks = (json.loads(file.read_text()) for file in (one / "0.json", two / "0.json", two / "1.json"))
    assert_same_update(ranks[0], alone)
    if name != "refill_kl":  # it uses each rollout twice
        trained_on = Counter(f"{value:.3f}" for value in logs[1]["advantage"] if abs(value) > 1e-3)
        assert Counter(ranks[0]["seen"]) + Counter(ranks[1]["seen"]) == trained_on
    for ours, expected in zip(ranks[0]["logs"], alone["logs"], strict=True):
        keys = [key for key in expected if key.startswith(("dynamic_sampling/", "reward", "shaping/k_eff"))]
        assert [ours[key] for key in keys] == pytest.approx([expected[key] for key in keys], abs=1e-4)


def test_replay_gives_the_advantages_back(folders, name):
    methods = [method_worker.SeesEverything()] if name == "own" else "own"
    assert replay(folders[1] / name, {"again": methods}).summary["max_change"]["again"] < 1e-4
