"""A real server as a teacher. The example in docs/process-reward.md runs the rest of the chain."""

import contextlib
import json
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import pytest

from tests.processes import free_port
from trl_shaping.reward_model import collect_traces
from trl_shaping.tasks import load_task

pytestmark = pytest.mark.slow

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture
def served(tmp_path):
    port, log = free_port(), tmp_path / "server.log"
    command = [Path(sys.executable).with_name("transformers"), "serve", SMOLLM2, "--dtype", "float32"]
    command += ["--host", "127.0.0.1", "--port", str(port)]
    with log.open("w") as output, subprocess.Popen(command, stdout=output, stderr=output) as server:
        try:
            deadline = time.monotonic() + 600
            while not is_up(port):
                assert server.poll() is None, log.read_text()
                assert time.monotonic() < deadline, log.read_text()
                time.sleep(1)
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            server.kill()


def is_up(port):
    with contextlib.suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{port}/health", timeout=5):
        return True
    return False


def test_its_replies_become_targets(served, tmp_path):
    load_task("number_sets").to_json(worked := tmp_path / "worked.jsonl")
    targets = collect_traces(
        dataset_name="number_sets",
        max_questions=4,
        weak_traces={"file": str(worked)},
        teachers=[{"base_url": served, "model": SMOLLM2, "request": {"max_tokens": 160, "temperature": 0}}],
        embedding_model="sentence-transformers/all-MiniLM-L6-v2",
        output_dir=tmp_path / "traces",
    )
    counts = json.loads((tmp_path / "traces/report.json").read_text())["counts"][SMOLLM2]
    assert (sum(counts.values()), counts["no reply"]) == (4, 0)
    assert len({row["question"] for row in targets if row["scores"][0] is not None}) == counts["usable"] > 0
