"""Running one job of a sweep in a process of its own, and remembering in its folder that it finished."""

import json
import multiprocessing
import os
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout

from .._files import holds, written_whole
from .._names import InputError
from .._versions import require_readable
from . import main
from .sweep_plan import Job

FORMAT_VERSION = 1
RECORD, CONFIG, LOG = (f"sweep_job.{suffix}" for suffix in ("json", "yaml", "log"))
TRAINS = ("train", "sft", "reward-model")
_SAVED_WORK = ("checkpoint-*", "*.safetensors")
_MAY_DIFFER = ("dataset_path",)
# accelerate imports DeepSpeed wherever it is installed.
_SLOW_IMPORTS = [
    *(f"{__package__}.{name}" for name in ("train", "sft", "eval")),
    "transformers.models.llama.modeling_llama",
    "deepspeed",
]


@dataclass(frozen=True)
class Runner:
    """`launcher` holds `accelerate launch`'s arguments, or None to train in one process."""

    launcher: Sequence[str] | None
    threads: int | None
    forks: bool  # from a process that has done the imports, which is only safe without an accelerator

    def run(self, job: Job) -> None:
        """Raises `InputError` with the reason if the job cannot run or fails."""
        if is_finished(job):
            return
        job.folder.mkdir(parents=True, exist_ok=True)
        try:
            with FileLock(job.folder / ".sweep_job.lock", timeout=0):
                if not is_finished(job):
                    self._run(job)
        except Timeout:
            raise InputError("another sweep is running it") from None

    def _run(self, job: Job) -> None:
        _write_record(job, is_done=False)
        (job.folder / CONFIG).write_text(yaml.safe_dump(job.config, sort_keys=False))
        arguments = [job.command, "--config", str(job.folder / CONFIG)]
        arguments += ["--resume_from_checkpoint", "true"] * (job.command in TRAINS)
        arguments += ["--overwrite_output_dir"] * (job.command in (*TRAINS, "warm-start"))  # the folder is this job's
        if code := self._exit_code(arguments, job.folder / LOG):
            lines = (job.folder / LOG).read_text(errors="replace").strip().splitlines() or [""]
            cause = next((line for line in reversed(lines) if "trl-shaping: error" in line), lines[-1])
            raise InputError(f"exit code {code}: {cause:.300} (see {job.folder / LOG})")
        _write_record(job, is_done=True)

    def _exit_code(self, arguments: list[str], log: Path) -> int | None:
        is_launched = self.launcher is not None and arguments[0] in TRAINS
        if self.forks and not is_launched:
            context = multiprocessing.get_context("forkserver")
            context.set_forkserver_preload(_SLOW_IMPORTS)
            process = context.Process(target=_run_here, args=(arguments, log, self.threads))
            process.start()
            process.join()
            return process.exitcode
        launcher = ["-m", "accelerate.commands.launch", *(self.launcher or ())] if is_launched else []
        env = os.environ | ({"OMP_NUM_THREADS": str(self.threads)} if self.threads else {})
        with log.open("ab") as output:
            command = [sys.executable, *launcher, "-m", "trl_shaping", *arguments]
            return subprocess.run(command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, env=env).returncode


def is_finished(job: Job) -> bool:
    """Raises `InputError` if the folder holds work that was made with other settings, or not by a sweep."""
    file = job.folder / RECORD
    if not file.exists():
        if any(not path.name.startswith(".") for path in job.folder.glob("*")):
            raise InputError("its folder is not empty, and no sweep made it")
        return False
    try:
        record = json.loads(file.read_bytes())
        require_readable(file, record["format_version"], FORMAT_VERSION)
        stored, wanted = record["config"] | {"command": record["command"]}, _as_stored(job)
    except (json.JSONDecodeError, KeyError, TypeError) as error:
        raise InputError(f"'{file}' cannot be read: {error}") from error
    changed = sorted(key for key in {*stored, *wanted} - {*_MAY_DIFFER} if stored.get(key) != wanted.get(key))
    if changed and (record["finished"] or holds(job.folder, _SAVED_WORK)):
        raise InputError(f"its folder was made with another {', '.join(changed)}. Remove it, or change output_dir")
    return bool(record["finished"])


def _as_stored(job: Job) -> dict[str, Any]:
    return dict(json.loads(json.dumps(job.config)), command=job.command)


def _write_record(job: Job, is_done: bool) -> None:
    record = {"format_version": FORMAT_VERSION, "command": job.command, "config": job.config, "finished": is_done}
    with written_whole(job.folder / RECORD) as unfinished:
        unfinished.write_text(json.dumps(record, indent=1) + "\n")


def _run_here(arguments: list[str], log: Path, threads: int | None) -> None:
    import torch

    with log.open("ab") as output:
        for stream in (1, 2):
            os.dup2(output.fileno(), stream)
    if threads:
        torch.set_num_threads(threads)
    main(arguments)
