"""CUDA's and NCCL's rules, and the waits for the device, on a simulated GPU. No real one has run this code."""

import json

import pytest

from tests import device_cases
from tests.processes import ROOT, python
from trl_shaping.methods.registry import BY_NAME

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", params=[[], ["--two-ranks"]], ids=["one rank", "two ranks"])
def ranks(request, tmp_path_factory):
    """In a process of its own, since the simulation patches torch."""
    folder = tmp_path_factory.mktemp("device")
    python("-m", "tests.device_cases", folder, *request.param, env={"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"})
    return [json.loads((folder / f"rank-{rank}.json").read_text()) for rank in range(1 + len(request.param))]


@pytest.mark.parametrize("name", device_cases.CASES)
def test_it_keeps_to_the_devices_rules(ranks, name):
    assert [fault for results in ranks for fault in results[name]["faults"]] == []


@pytest.mark.parametrize("setting", ["waits", "waits with vllm", "waits with no accumulation"])
@pytest.mark.parametrize("phase", ["update", "generate"])
def test_we_wait_for_the_device_at_most_a_quarter_more_often_than_stock(ranks, setting, phase):
    """Every rollout is live, so each micro-batch takes a pass."""
    stock, ours = (ranks[0][f"{setting}: {arm}"]["waits"][phase] for arm in ("stock", "ours"))
    assert 0 < ours <= 1.25 * stock


def test_every_method_has_a_case():
    source = (ROOT / "tests/device_cases.py").read_text()
    assert [name for name in BY_NAME if f'"{name}"' not in source] == []
