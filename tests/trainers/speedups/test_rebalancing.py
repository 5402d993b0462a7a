"""Real ranks with a long tail of lengths, against stock TRL on the same ranks."""

import json
import random
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from trl import GRPOConfig, GRPOTrainer

from tests import tiny
from tests.processes import on_ranks
from tests.same_update import SETTINGS, assert_same_update, some_equal, trained
from trl_shaping import ShapedGRPOTrainer
from trl_shaping.trainers.speedups import rebalancing

RUNS = {
    "dapo": {},
    "grpo, reused": {"loss_type": "grpo", "num_iterations": 2, "max_steps": 2},
    "KL": {"loss_type": "dr_grpo", "beta": 0.04, "pad_to_multiple_of": 8},
    "no accumulation": {"per_device_train_batch_size": 12, "gradient_accumulation_steps": 1},
}


def worker(model, folder):
    draw = random.Random(0)
    texts = ["".join(draw.choices("abc", k=min(int(draw.lognormvariate(4.3, 0.8)), 256))) for _ in range(48)]
    for name, changes in RUNS.items():
        sizes = {"max_steps": 1, "per_device_train_batch_size": 4, "gradient_accumulation_steps": 3}
        args = GRPOConfig(**tiny.settings(folder, **SETTINGS | sizes | changes))
        runs = [
            trained(kind, model, some_equal, args, rollout_func=tiny.scripted(texts))
            for kind in (ShapedGRPOTrainer, GRPOTrainer)
        ]
        (folder / f"{name}-{args.process_index}.json").write_text(json.dumps(runs))


@pytest.fixture(scope="module")
def folder(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("rebalancing")
    on_ranks(4, "-m", __name__, model, folder)
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("name", RUNS)
def test_four_ranks_share_the_tokens_evenly_and_make_stock_trls_update(folder, name):
    ours, stock = zip(*(json.loads((folder / f"{name}-{rank}.json").read_text()) for rank in range(4)), strict=True)
    assert_same_update(ours[0], stock[0])
    assert ours[0]["logs"][0]["loss"] == pytest.approx(stock[0]["logs"][0]["loss"], abs=1e-4)
    tokens = [sum(rank["trained_on"]) for rank in ours]
    assert max(tokens) <= 1.15 * sum(tokens) / 4
    assert min(rank["packed"] for rank in ours) > 1
    assert max(max(rank["trained_on"]) for rank in ours) <= max(max(rank["trained_on"]) for rank in stock)


def step_of(rank, rows=8, width=2048):
    """Two micro-batches of a long tail of lengths, with the keys of a run with a KL term."""
    draw = torch.Generator().manual_seed(rank)
    for _ in range(2):
        lengths = torch.empty(rows).log_normal_(6, 0.8, generator=draw).clamp(1, width)
        mask, prompts = (torch.arange(width) < lengths[:, None]).long(), torch.full((rows, 64), rank)
        yield {
            "prompt_ids": prompts,
            "prompt_mask": torch.ones_like(prompts),
            "completion_ids": torch.randint(99, mask.shape, generator=draw) * mask,
            "completion_mask": mask,
            "ref_per_token_logps": torch.rand(mask.shape, generator=draw) * mask,
            "advantages": torch.randn(rows, generator=draw) * (rank % 2),
        }


class HeldBytes(TorchDispatchMode):
    """The most that the tensors made under it hold at one time."""

    held = peak = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        given = {leaf.untyped_storage().data_ptr() for leaf in tree_leaves(args) if torch.is_tensor(leaf)}
        for storage in (leaf.untyped_storage() for leaf in tree_leaves(result) if torch.is_tensor(leaf)):
            if storage.data_ptr() not in given:
                self.add(storage.nbytes())
                weakref.finalize(storage, self.add, -storage.nbytes())
        return result

    def add(self, size):
        self.held += size
        self.peak = max(self.peak, self.held)


@pytest.mark.parametrize("ranks", [8, 64])
def test_rebalancing_adds_at_most_three_times_a_ranks_batch(monkeypatch, ranks):
    """Threads stand in for the ranks. What a rank is told in the summaries counts too."""
    barrier, posted, local = threading.Barrier(ranks, timeout=100), [None] * ranks, threading.local()

    def exchanged(value, read):
        posted[local.rank] = value
        barrier.wait()
        result = read()
        barrier.wait()
        return result

    def gather(values, device):
        gathered = exchanged(values, lambda: np.stack(posted))
        local.memory.add(gathered.nbytes)
        return gathered

    def all_to_all(values, sent, received):
        result = exchanged(values.split(sent), lambda: torch.cat([parts[local.rank] for parts in posted]))
        assert len(result) == sum(received)
        return result

    for name, function in {"gather_numbers": gather, "all_to_all": all_to_all, "rank": lambda: local.rank}.items():
        monkeypatch.setattr(rebalancing, name, function)

    def rollouts(step):
        for batch in step:
            for row, mask in enumerate(batch["completion_mask"].bool()):
                tokens = (batch[key][row][mask].tolist() for key in ("completion_ids", "ref_per_token_logps"))
                yield batch["prompt_ids"][row].tolist(), batch["advantages"][row].item(), *tokens

    def run(rank):
        local.rank, given = rank, list(step_of(rank))
        with HeldBytes() as local.memory:
            moved = rebalancing.rebalanced(given, size=8, is_exact=True, skips=True, pad_token_id=0, multiple=128)
        size = sum(value.nbytes for batch in given for value in batch.values())
        return local.memory.peak / size, list(rollouts(given)), list(rollouts(moved))

    with ThreadPoolExecutor(ranks) as pool:
        growth, given, moved = zip(*pool.map(run, range(ranks)), strict=True)
    assert 0.5 < max(growth) <= 3
    assert given != moved
    assert sorted(chain(*given)) == sorted(chain(*moved))


if __name__ == "__main__":
    worker(sys.argv[1], Path(sys.argv[2]))
