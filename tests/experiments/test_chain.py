"""From questions to a policy trained with the process reward, with a real server as a teacher."""

import contextlib
import json
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import pytest
import yaml

from tests.processes import free_port
from trl_shaping.cli import main
from trl_shaping.reward_model.targets import read_targets
from trl_shaping.tasks import load_task

pytestmark = pytest.mark.examples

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


def command(name, **config):
    Path(f"{name}.yaml").write_text(yaml.safe_dump(config | {"output_dir": name}))
    main([name, "--config", f"{name}.yaml"])


def test_the_chain_ends_in_an_ears_run_that_logs_the_process_reward(users_folder, served, monkeypatch):
    monkeypatch.chdir(users_folder)
    policy = "runs/quickstart/warm-start"
    load_task("number_sets").to_json("worked.jsonl")

    command(
        "traces",
        dataset_name="number_sets",
        max_questions=6,
        weak_traces={"model_name_or_path": policy, "max_new_tokens": 28},
        teachers=[
            {
                "base_url": served,
                "model": SMOLLM2,
                "max_concurrency": 2,
                "request": {"max_tokens": 160, "temperature": 0},
            },
            {"file": "worked.jsonl"},
        ],
        embedding_model="sentence-transformers/all-MiniLM-L6-v2",
    )
    counts = json.loads(Path("traces/report.json").read_text())["counts"][SMOLLM2]
    assert (sum(counts.values()), counts["no reply"]) == (6, 0)
    rows = read_targets(Path("traces/targets.parquet"))
    assert len({row["question"] for row in rows if row["scores"][0] is not None}) == counts["usable"] > 0

    command("reward-model", model_name_or_path=policy, dataset_name="traces", max_steps=60, learning_rate=1e-3)
    process = {"name": "GatedProcessReward", "weight": 0.5, "model_name_or_path": "reward-model"}
    command(
        "train",
        method="ears",
        model_name_or_path=policy,
        dataset_name="number_sets",
        reward_funcs=["set_correctness_reward", "think_answer_format_reward", process],
        max_steps=5,
        per_device_train_batch_size=32,
        max_completion_length=28,
        logging_steps=1,
    )
    logs = json.loads(Path("train/trainer_state.json").read_text())["log_history"][:-1]
    assert (len(logs), logs[0]["ears/alpha"]) == (5, 0.5)
    for log in logs:
        correctness, form, paid = (
            log[f"rewards/{name}_reward/mean"] for name in ("set_correctness", "think_answer_format", "gated_process")
        )
        assert 0 < paid < log["process/paid_share"] < 1
        assert log["reward"] == pytest.approx(correctness + form + paid / 2, abs=1e-5)
