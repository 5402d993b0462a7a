"""Nothing is lost or mixed when two runs meet, a process is killed or the disk fills."""

import json
import multiprocessing
import os
import resource
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest
from transformers import Trainer

from tests import tiny
from tests.files import write_jsonl
from tests.processes import ON_LOOPBACK, ROOT, error_of, free_port
from trl_shaping.analysis import read_rollouts
from trl_shaping.cli import main
from trl_shaping.evaluation import evaluate
from trl_shaping.experiments.running import train_and_save
from trl_shaping.experiments.training import build_trainer


@contextmanager
def files_end_at(size):
    """The system refuses to write past this size in any file, which stops a writer as a full disk does."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def contents(folder):
    return {path.name: path.is_file() and path.read_bytes() for path in folder.iterdir()}


def wait_until(condition, seconds=240):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def is_alive(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


class TestOneRunInAFolder:
    def test_a_second_training_is_refused_and_leaves_the_log_alone(self, config_file, tmp_path):
        def reward(completion_ids, trainer_state, **kwargs):
            if trainer_state.global_step == 1:
                with ThreadPoolExecutor(1) as pool:
                    errors.extend(
                        pool.submit(start).exception() for start in (lambda: train_and_save(second), second.train)
                    )
            return tiny.token_reward(completion_ids)

        second, errors = build_trainer(config_file(overwrite_output_dir=True)), []
        train_and_save(build_trainer(config_file(), reward_funcs=[reward]))
        assert ["Another run is writing" in str(error) for error in errors] == [True, True]
        assert (len(read_rollouts(tmp_path / "out")), (tmp_path / "out/rollouts.1").exists()) == (16, False)

    def test_so_is_one_that_was_still_loading_while_the_first_ran(self, config_file):
        first, second = build_trainer(config_file()), build_trainer(config_file())
        train_and_save(first)
        with pytest.raises(ValueError, match="already holds a run"):
            train_and_save(second)

    def test_the_lock_ends_with_a_killed_run_although_its_child_lives(self, tmp_path):
        from trl_shaping.runs.locks import training_lock

        def die_with_a_child():
            with training_lock(tmp_path):
                if not os.fork():
                    (tmp_path / "child").touch()
                    time.sleep(5)
                    os._exit(0)
                wait_until((tmp_path / "child").exists)
                os.kill(os.getpid(), signal.SIGKILL)

        (run := multiprocessing.get_context("fork").Process(target=die_with_a_child)).start()
        wait_until(lambda: run.exitcode == -signal.SIGKILL)
        with training_lock(tmp_path):
            assert (tmp_path / "child").exists()


class TestFullDisk:
    def test_a_failed_save_keeps_the_old_model(self, config, tmp_path, capsys):
        main(["train", *config(max_steps=1)])
        before, flags = contents(tmp_path / "out"), config(overwrite_output_dir=True)
        with files_end_at(len(before["model.safetensors"]) - 1):
            error = error_of(["train", *flags], capsys)
        assert f"error: File too large while writing in '{tmp_path / 'out'}'." in error
        after = contents(tmp_path / "out")
        changed = {name for name in after if after[name] != before.get(name)}
        assert changed == {"run.json", "rollouts.1", "replaced_by_a_later_run"}
        assert before.keys() < after.keys()

    def test_a_failed_checkpoint_gets_one_line(self, config, model, capsys):
        flags = config(save_strategy="steps", save_steps=1, optim="adamw_torch")
        with files_end_at(Path(model, "model.safetensors").stat().st_size + 1000):  # the optimiser's file is larger
            assert "as on a full disk, while writing in" in error_of(["train", *flags], capsys)

    @pytest.mark.parametrize(("command", "name"), [("replay", "old.parquet"), ("report", "old.html")])
    def test_a_failed_output_keeps_the_old_file_and_leaves_no_other(self, tmp_path, capsys, command, name):
        (tmp_path / name).write_text("old")
        arguments = [command, str(ROOT / "tests/release/057f4c0/stored/scripted"), "--output", str(tmp_path / name)]
        with files_end_at(4000):
            assert "File too large" in error_of(arguments, capsys)
        assert contents(tmp_path) == {name: b"old"}

    def test_a_resumed_evaluation_has_the_samples_of_an_uninterrupted_one(self, model, tmp_path):
        task = str(write_jsonl(tmp_path / "task.jsonl", [{"prompt": f"q{i}", "answer": "A"} for i in range(12)]))
        settings = {"model_name_or_path": model, "tasks": [task], "num_samples": 4, "max_new_tokens": 6}
        evaluate(**settings, output_dir=tmp_path / "whole")
        whole = (tmp_path / "whole/samples/task.jsonl").read_bytes()
        with files_end_at(len(whole) // 2), pytest.raises(OSError, match="too large"):
            evaluate(**settings, output_dir=tmp_path / "resumed")
        evaluate(**settings, output_dir=tmp_path / "resumed")
        assert (tmp_path / "resumed/samples/task.jsonl").read_bytes() == whole

    def test_too_little_room_for_the_model_is_known_at_the_start(self, config, tmp_path, capsys, monkeypatch):
        usage = shutil.disk_usage(tmp_path)
        monkeypatch.setattr(shutil, "disk_usage", lambda path: usage._replace(free=1000))
        assert "MB free, but saving takes" in error_of(["train", *config()], capsys)
        assert not (tmp_path / "out/rollouts").exists()

    @pytest.mark.parametrize(
        "command",
        [
            "train --model_name_or_path missing --dataset_name sums --output_dir {}",
            "sft --model_name_or_path missing --output_dir {}",
            "warm-start --output_dir {}",
            "quickstart --output_dir {}",
            "scorecard --output_dir {}",
            "replay missing --output {}/x.parquet",
            "report missing --output {}/x.html",
            "compare missing --plot {}/x.png",
        ],
    )
    def test_a_folder_that_takes_no_write_is_named_first(self, tmp_path, capsys, command):
        with files_end_at(0):
            assert f"Cannot write in '{tmp_path}/out'" in error_of(command.format(tmp_path / "out").split(), capsys)


def test_a_push_comes_once_after_the_model_is_in_place(config_file, tmp_path, monkeypatch):
    trainer, seen = build_trainer(config_file(max_steps=1)), []
    trainer.args.push_to_hub = True
    monkeypatch.setattr(Trainer, "push_to_hub", lambda *_, **__: seen.append(sorted(tmp_path.glob("out/[.m]*"))))
    train_and_save(trainer)
    assert [[path.name for path in paths] for paths in seen] == [[".gitignore", "model.safetensors"]]


def stalling_reward(completion_ids, **kwargs):
    Path(os.environ["PIDS"], str(os.getpid())).touch()
    time.sleep(300)


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2])
def test_a_job_ends_when_only_its_sweep_is_killed(config_file, tmp_path, ranks):
    train = config_file(reward_funcs=[f"{__name__}.stalling_reward"], per_device_train_batch_size=4)
    sweep = {"output_dir": str(tmp_path / "sweep"), "train": str(train), "grid": {"beta": [0]}}
    (tmp_path / "sweep.yaml").write_text(json.dumps(sweep))
    launcher = f"--multi_gpu --num_processes 2 --main_process_ip 127.0.0.1 --main_process_port {free_port()}"
    flags = ["--config", tmp_path / "sweep.yaml", *[f"--accelerate_args={launcher}"] * (ranks - 1)]
    (pids := tmp_path / "pids").mkdir()
    env = os.environ | ON_LOOPBACK | {"PIDS": str(pids)}
    with subprocess.Popen([sys.executable, "-m", "trl_shaping", "sweep", *flags], cwd=ROOT, env=env) as parent:
        wait_until(lambda: len(list(pids.iterdir())) == ranks or parent.poll() is not None)
        family = psutil.Process(parent.pid).children(recursive=True)
        parent.kill()
    try:
        assert {int(path.name) for path in pids.iterdir()} < {process.pid for process in family}
        wait_until(lambda: not any(is_alive(process.pid) for process in family), seconds=60)
    finally:
        for process in family:
            with suppress(psutil.NoSuchProcess):
                process.kill()
