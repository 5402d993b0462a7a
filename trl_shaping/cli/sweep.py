"""`trl-shaping sweep`."""

import argparse
import multiprocessing
import os
import shlex
import sys
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

import torch
from tqdm.auto import tqdm

from .._names import InputError, require_positive
from .sweep_jobs import Runner, is_finished
from .sweep_plan import Job, Plan, PlannedRun, add_plan_flags, read_plan


def run(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser("trl-shaping sweep", allow_abbrev=False)
    parser.add_argument("--config", type=Path, required=True)
    add_plan_flags(parser)
    parser.add_argument("--dry_run", "--dry-run", action="store_true")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--accelerate", action="store_true")
    parser.add_argument("--accelerate_config")
    parser.add_argument("--accelerate_args", default="")
    options = parser.parse_args(arguments)
    require_positive(int, jobs=options.jobs)
    launcher = [
        *(["--config_file", options.accelerate_config] if options.accelerate_config else []),
        *shlex.split(options.accelerate_args),
    ]
    is_launched = options.accelerate or bool(launcher)
    if is_launched and options.jobs > 1:
        raise InputError("A launched job takes every GPU, so --jobs must be 1 with accelerate.")
    plan = read_plan(options.config, options)
    jobs = {job.folder: job for planned in plan.runs for job in planned.jobs}
    states = {folder: _state(job) for folder, job in jobs.items()}
    finished = list(states.values()).count("finished")
    if options.dry_run:
        print("\n".join(f"{jobs[folder].command:<13}{folder}: {state}" for folder, state in states.items()))
    print(f"{len(plan.runs)} run(s) in {len(jobs)} job(s), of which {finished} are finished")
    if options.dry_run:
        return

    threads = max((os.cpu_count() or 1) // options.jobs, 1) if options.jobs > 1 else None
    forks = "forkserver" in multiprocessing.get_all_start_methods() and not torch.accelerator.is_available()
    failures = _run_all(plan, Runner(launcher if is_launched else None, threads, forks), options.jobs)
    if failures:
        print(f"\n{len(failures)} job(s) failed, and what needs them was not run:", file=sys.stderr)
        print("\n".join(f"  {folder}: {reason}" for folder, reason in failures.items()), file=sys.stderr)
        raise SystemExit(1)
    print(f"Every job is finished. `trl-shaping compare {options.config}` prints the table.")


def _state(job: Job) -> str:
    try:
        return "finished" if is_finished(job) else "to run"
    except InputError as error:
        return f"cannot run, because {error}"


def _run_all(plan: Plan, runner: Runner, at_once: int) -> dict[Path, str]:
    locks = {job.folder: threading.Lock() for planned in plan.runs for job in planned.jobs}  # runs share steps
    failures: dict[Path, str] = {}
    stopping = threading.Event()

    def carry_out(planned: PlannedRun) -> None:
        for job in planned.jobs:
            with locks[job.folder]:
                if job.folder in failures or stopping.is_set():
                    return
                progress.set_postfix_str(f"{job.command} {job.folder}")
                try:
                    runner.run(job)
                except (InputError, OSError) as error:
                    failures[job.folder] = str(error)
                    progress.write(f"Failed: {job.folder}: {error}", file=sys.stderr)
                    return

    with tqdm(total=len(plan.runs), unit="run") as progress, ThreadPoolExecutor(at_once) as pool:
        try:
            for done in as_completed([pool.submit(carry_out, planned) for planned in plan.runs]):
                done.result()
                progress.update()
        finally:
            stopping.set()
    return failures
