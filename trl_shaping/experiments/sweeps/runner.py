"""Running one job of a sweep in a process of its own."""

import json
import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import IO

import cloudpickle
import torch

from ..._utils.errors import InputError
from ..._utils.plain import as_plain
from ...runs.locks import write_lock
from ...runs.sweep_plan import Job
from .job_records import LOG, is_job_done, redact_log, stored_config, write_job_record
from .orphans import this_process
from .user_code import module_checksums

_WORKER = ("-m", f"{__package__}.worker")
_TRAINS = ("train", "sft", "reward-model")


def pickled_job(job: Job) -> bytes:
    """The job for its process. cloudpickle takes along the code of anything that a notebook or a script defined."""
    # As JSON, the config's strings can be searched at any depth, and its objects are left out.
    names = json.dumps(job.config, default=lambda _: None, skipkeys=True)
    if '"__main__.' in names or "name: __main__." in names:
        raise InputError(
            "A sweep's jobs run in other processes, where a dotted path that starts with __main__ finds nothing. "
            "Give the object itself, or move it into a module."
        )
    config = dict(job.config)
    if job.command in _TRAINS:
        config["resume_from_checkpoint"] = True
    if job.command in (*_TRAINS, "warm-start"):
        # The job's record has shown that the folder is its own.
        config["overwrite_output_dir"] = True
    try:
        # The worker needs the caller's import path before it can load the job.
        return pickle.dumps(sys.path) + bytes(cloudpickle.dumps((Job(job.command, config), this_process())))
    except (pickle.PicklingError, TypeError) as error:
        raise InputError(
            f"A method or a reward of '{job.folder}' cannot be sent to the job's process: {error}. "
            "Define it in a module, and name it by its dotted path."
        ) from error


class JobRunner:
    """Runs one job at a time. `launcher` holds `accelerate launch`'s arguments, or None to train in one process."""

    def __init__(self, launcher: Sequence[str] | None, threads: int | None) -> None:
        self._launcher = launcher
        # A job prints into its log, which is read as UTF-8.
        self._env = os.environ | {"PYTHONIOENCODING": "utf-8:backslashreplace"}
        if threads:
            self._env["OMP_NUM_THREADS"] = str(threads)
        self._forking_worker: tuple[subprocess.Popen[bytes], IO[str]] | None = None

    def run(self, job: Job, pickled: bytes) -> None:
        """Raises `InputError` with the reason if the job cannot run or fails."""
        if is_job_done(job):
            return
        with write_lock(job.folder, ".sweep_job.lock", "It is another sweep's job."):
            # Another sweep may have finished the job just before this one took the lock.
            if not is_job_done(job):
                self._run(job, pickled)

    def close(self) -> None:
        if self._forking_worker is not None:
            process, replies = self._forking_worker
            self._forking_worker = None
            process.communicate()
            replies.close()

    def _run(self, job: Job, pickled: bytes) -> None:
        modules = module_checksums(as_plain(job.config))
        write_job_record(job, modules, is_done=False)
        log = job.folder / LOG
        # Other machines of a launch can read only the job's folder, but a secret must never be there.
        folder = job.folder if stored_config(job) == job.config else None
        with tempfile.NamedTemporaryFile(prefix="_sweep_job", dir=folder) as file:
            file.write(pickled)
            file.flush()
            code = self._exit_code(job.command, file.name, log)
        output = redact_log(job)
        if code:
            lines = output.strip().splitlines() or [""]
            cause = next((line for line in reversed(lines) if "trl-shaping: error" in line), lines[-1])
            raise InputError(f"exit code {code}: {cause:.300} (see {log})")
        write_job_record(job, modules, is_done=True)

    def _exit_code(self, command: str, file: str, log: Path) -> int:
        is_launched = self._launcher is not None and command in _TRAINS
        launcher = ["-m", "accelerate.commands.launch", *(self._launcher or ())] if is_launched else []
        # A fork saves the time of the imports, but it breaks a GPU's state.
        can_fork = hasattr(os, "fork") and not torch.accelerator.is_available()
        with log.open("ab") as output:
            if is_launched or not can_fork:
                arguments = [sys.executable, *launcher, *_WORKER, file]
                return subprocess.call(arguments, stdin=subprocess.DEVNULL, stdout=output, stderr=output, env=self._env)
            if self._forking_worker is None:
                self._forking_worker = self._start_worker(output)
        process, replies = self._forking_worker
        assert process.stdin is not None
        process.stdin.write(f"{json.dumps([file, str(log)])}\n".encode())
        reply = replies.readline()
        if reply:
            return int(reply)
        # The worker itself died, so the next job starts another.
        self.close()
        return process.returncode or 1

    def _start_worker(self, output: IO[bytes]) -> tuple[subprocess.Popen[bytes], IO[str]]:
        replies, reply_to = os.pipe()
        process = subprocess.Popen(
            [sys.executable, *_WORKER, "--reply_to", str(reply_to)],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            pass_fds=[reply_to],
            env=self._env,
        )
        os.close(reply_to)
        return process, os.fdopen(replies)
