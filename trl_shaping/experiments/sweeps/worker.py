"""The process in which a sweep's jobs run. It is started with `-m`, so it never imports the user's script.

Given a job's file, it runs that job. With `--reply_to`, it reads such files' paths from its input, runs each in a
fork of itself, and replies with the exit code. The forks share its imports, which take longer than a tiny job.
"""

import contextlib
import importlib
import json
import multiprocessing
import os
import pickle
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pandas as pd
from transformers import Trainer

from ..._utils.exits import without_traceback
from ...evaluation import evaluate
from ...reward_model import collect_traces
from ...runs.folder import RUN_FILE, STATE_FILE
from ...runs.trackers import log_to_trackers
from .. import sft, train, train_reward_model, warm_start
from .job_records import redact_log
from .orphans import end_with

_JOBS: dict[str, Callable[..., Any]] = {
    "train": train,
    "sft": sft,
    "reward-model": train_reward_model,
    "warm-start": warm_start,
    "traces": collect_traces,
    "eval": evaluate,
}
# A job would import these late, and again in each fork. accelerate imports DeepSpeed if it is installed.
_LATE_IMPORTS = ("transformers.models.llama.modeling_llama", "deepspeed")


def _run_job(file: str) -> None:
    with Path(file).open("rb") as stream:
        # The path is set first, since the config may hold objects from the caller's modules.
        sys.path[:] = pickle.load(stream)
        job, sweep = pickle.load(stream)

    def tidy() -> None:
        """Cleans up in place of a sweep that was killed, because the file and the log may hold secrets."""
        Path(file).unlink(missing_ok=True)
        redact_log(job)

    end_with(sweep, tidy)
    with without_traceback():
        result = _JOBS[job.command](job.config)
    if isinstance(result, Trainer):
        result.end()
    elif job.command == "eval":
        _log_held_out(job.folder, Path(job.config["model_name_or_path"]), result)


def _log_held_out(evaluation: Path, run: Path, scores: pd.DataFrame) -> None:
    """Sends the scores to the trackers' runs that trained the model, unless the sweep only evaluates it."""
    if evaluation.is_relative_to(run) and (run / RUN_FILE).exists():
        record = json.loads((run / RUN_FILE).read_bytes())
        state = json.loads((run / STATE_FILE).read_bytes())
        named = {f"held_out/{row.task}/{row.metric}": row.value for row in scores.itertuples()}
        log_to_trackers(record.get("trackers", {}), named, state["global_step"])


def _run_logged(file: str, log: str) -> None:
    with Path(log).open("ab") as output:
        for stream in (1, 2):
            os.dup2(output.fileno(), stream)
    _run_job(file)


def _serve(reply_to: int) -> None:
    for name in _LATE_IMPORTS:
        with contextlib.suppress(ImportError):
            importlib.import_module(name)
    while line := sys.stdin.readline():
        process = multiprocessing.get_context("fork").Process(target=_run_logged, args=json.loads(line))
        process.start()
        process.join()
        os.write(reply_to, f"{process.exitcode}\n".encode())


if __name__ == "__main__":
    if sys.argv[1] == "--reply_to":
        _serve(int(sys.argv[2]))
    else:
        _run_job(sys.argv[1])
