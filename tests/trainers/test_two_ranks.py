import json

import pytest

from tests.processes import on_ranks
from tests.rank_worker import SPEEDUP_RUNS
from tests.same_update import assert_same_update
from tests.watching import assert_trained_on, groups_of
from trl_shaping.experiments.self_check import reference

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def folder(model, embedder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    on_ranks(2, "-m", "tests.rank_worker", model, embedder, folder)
    return folder


@pytest.fixture
def ranks(folder):
    def read(name):
        results = [json.loads((folder / f"{name}-{rank}.json").read_text()) for rank in range(2)]
        assert [(result["world_size"], result["wrapper"]) for result in results] == [(2, "DistributedDataParallel")] * 2
        return results

    return read


@pytest.mark.parametrize(
    "name", ["ears", "ears_fallback", "vllm_colocate", "vllm_server", "vane", "both_lora", "vane_reward"]
)
def test_split_groups_get_the_advantages_of_whole_ones(ranks, embedder, name):
    first, second = ranks(name)
    assert {len(group) for group in groups_of(first["records"])} == {2, 4}
    records = first["records"] + second["records"]
    assert {record["training"] for record in records} == {True, False}
    recomputation = {
        "vane": {"embedder": embedder},
        "vane_reward": {"embedder": embedder},
        "both_lora": {"embedder": "policy", "total_steps": 3},
    }.get(name, {"total_steps": 3})
    assert_trained_on(records, 4, **recomputation)

    last_step = [record["advantage"] for record in records if record["training"] and record["step"] == 2]
    assert first["logged"] == second["logged"]
    assert sorted(first["logged"]) == sorted(last_step)


def test_no_method_gives_stock_weights(ranks):
    assert ranks("no_method")[0]["weights"] == ranks("stock")[0]["weights"] != ranks("ears")[0]["weights"]


@pytest.mark.parametrize("name", [*SPEEDUP_RUNS, "positions"])
def test_both_speed_ups_give_stocks_update(folder, name):
    results = [json.loads((folder / f"speedups_{name}-{rank}.json").read_text()) for rank in range(2)]
    for result in results:
        assert result["world_size"] == 2
        assert_same_update(result["ours"], result["stock"])
        assert result["ours"]["rebalanced"] > 0
        assert result["ours"]["tokens"] < 0.8 * result["stock"]["tokens"]


def test_a_rank_with_nothing_to_embed_keeps_up(ranks):
    first, second = ranks("idle_rank")
    assert first["logged"] == pytest.approx([*reference.grpo([1.5, -0.5]), 0, 0, 0, 0], abs=1e-4)
    assert [record["advantage"] for record in second["records"]] == [0, 0, 0]
    assert first["log"]["vane/outcome_novelty"] == 0.5
