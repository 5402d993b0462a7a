"""The `sweep` job: running a plan's jobs in order, several runs at once."""

import os
import shlex
import sys
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack, closing
from pathlib import Path
from queue import SimpleQueue
from typing import Any

import pandas as pd
from tqdm.auto import tqdm

from ..._utils.errors import InputError, require_positive
from ..._utils.mistakes import Mistakes
from ..._utils.settings import Config, read_settings
from ...evaluation import evaluating
from ...reward_model.traces import collecting
from ...runs.sweep_plan import Job, PlannedRun, read_plan
from .. import finetuning, reward_modelling, training, warm_starting
from .job_records import is_job_done
from .runner import JobRunner, pickled_job

_SETTINGS: dict[str, Sequence[type]] = {
    "train": training.SETTINGS,
    "sft": finetuning.SETTINGS,
    "reward-model": reward_modelling.SETTINGS,
    "warm-start": warm_starting.SETTINGS,
    "traces": collecting.SETTINGS,
    "eval": evaluating.SETTINGS,
}


def sweep(
    config: Config = None,
    *,
    only: str | Sequence[str] = (),
    set: str | Mapping[str, Any] | None = None,
    dataset_path: str | os.PathLike[str] | None = None,
    dry_run: bool = False,
    jobs: int = 1,
    accelerate: bool = False,
    accelerate_config: str | os.PathLike[str] | None = None,
    accelerate_args: str = "",
    **keys: object,
) -> pd.DataFrame:
    """Train and evaluate a grid of settings and seeds, each job in its own process. A second call carries on.

    Methods and rewards may be objects, also ones that a notebook defined. A job that fails is reported, and the others
    go on.

    Args:
        config: A sweep's YAML file, or a mapping of its keys.
        only: Run only the runs that have these labels.
        set: Settings for every run.
        dataset_path: A folder with local copies of the known tasks.
        dry_run: List the jobs and check their configs, but run none.
        jobs: How many runs train at once, without accelerate.
        accelerate: Train through `accelerate launch`.
        accelerate_config: Train through `accelerate launch` with this config file.
        accelerate_args: More flags for `accelerate launch`.
        **keys: Keys of a sweep's config, such as `train`, `eval`, `grid`, `seeds` and `output_dir`. They win over the
            config.

    Returns:
        A row for each job of each run, with `labels`, `seed`, `command`, `folder`, `state` and `reason`. The state is
        "finished", "to run", "failed" or "cannot run". `compare` takes this table.
    """
    require_positive(int, jobs=jobs)
    launcher = shlex.split(accelerate_args)
    if accelerate_config:
        launcher = ["--config_file", str(accelerate_config), *launcher]
    is_launched = accelerate or bool(launcher)
    if is_launched and jobs > 1:
        raise InputError("A launched job takes every GPU, so --jobs must be 1 with accelerate.")
    plan = read_plan(config, keys, only, set, dataset_path)
    pickled = {job.folder: pickled_job(job) for run in plan.runs for job in run.jobs}
    # Runs that train at once share the cores.
    threads = max((os.cpu_count() or 1) // jobs, 1) if jobs > 1 else None
    runners = [JobRunner(launcher if is_launched else None, threads) for _ in range(jobs)]
    failures = {} if dry_run else _run_all(plan.runs, pickled, runners)
    rows = []
    for run in plan.runs:
        for job in run.jobs:
            state, reason = _state(job, failures, dry_run)
            rows.append((run.labels, run.seed, job.command, str(job.folder), state, reason))
    table = pd.DataFrame(rows, columns=["labels", "seed", "command", "folder", "state", "reason"])
    table.attrs["baseline"] = plan.baseline
    return table


def _state(job: Job, failures: Mapping[Path, str], checks_config: bool) -> tuple[str, str]:
    if job.folder in failures:
        return "failed", failures[job.folder]
    try:
        if is_job_done(job):
            return "finished", ""
        if checks_config:
            mistakes = Mistakes()
            read_settings(_SETTINGS[job.command], job.config, {}, mistakes)
            mistakes.raise_any()
    except InputError as error:
        return "cannot run", str(error)
    return "to run", ""


def _run_all(
    runs: Sequence[PlannedRun], pickled: Mapping[Path, bytes], runners: Sequence[JobRunner]
) -> dict[Path, str]:
    """Returns the reason for each job that failed, by its folder."""
    # Several runs may share a job. The first to reach it does it, and the others wait.
    locks = {folder: threading.Lock() for folder in pickled}
    failures: dict[Path, str] = {}
    idle: SimpleQueue[JobRunner] = SimpleQueue()
    stopping = threading.Event()

    def carry_out(run: PlannedRun) -> None:
        runner = idle.get()
        try:
            for job in run.jobs:
                with locks[job.folder]:
                    if job.folder in failures or stopping.is_set():
                        return
                    progress.set_postfix_str(f"{job.command} {job.folder}")
                    try:
                        runner.run(job, pickled[job.folder])
                    except (InputError, OSError) as error:
                        failures[job.folder] = str(error)
                        progress.write(f"Failed: {job.folder}: {error}", file=sys.stderr)
                        return
        finally:
            idle.put(runner)

    with (
        ExitStack() as closers,
        tqdm(total=len(runs), unit="run") as progress,
        ThreadPoolExecutor(len(runners)) as pool,
    ):
        for runner in runners:
            idle.put(closers.enter_context(closing(runner)))
        try:
            for done in as_completed([pool.submit(carry_out, run) for run in runs]):
                done.result()
                progress.update()
        finally:
            # After an interrupt, the runs that are waiting must not start.
            stopping.set()
    return failures
