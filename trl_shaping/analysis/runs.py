"""A run's rollout log, read one batch at a time."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
from tqdm.auto import tqdm

from .._utils.errors import InputError
from ..runs.checkpoints import STATE_FILE, is_replaced
from ..runs.record import RUN_FILE
from ..runs.rollout_log import FOLDER, StoredBatch, batch_files

PathLike = str | os.PathLike[str]


class Run:
    """The batches that a log had when it was opened. `notes` take the place of those that each batch has."""

    def __init__(self, source: Path, files: Iterable[Path], notes: Mapping[str, Any] | None = None) -> None:
        self.source, self.files, self._notes = source, [file.absolute() for file in files], notes or {}
        self._stamps = list(map(_stamp, self.files))
        self._contents: list[bytes] = []

    @property
    def folder(self) -> Path | None:
        """The run's `output_dir`. A log that was moved aside has none, since that folder is now a later run's."""
        return self.files[0].parent.parent if self.files[0].parent.name == FOLDER else None

    @property
    def record(self) -> dict[str, Any]:
        """The run's run.json, or nothing."""
        return _read_json(self.folder / RUN_FILE) if self.folder else {}

    @property
    def trl_history(self) -> list[dict[str, Any]]:
        is_own = self.folder and not is_replaced(self.folder)
        return list(_read_json(self.folder / STATE_FILE).get("log_history", [])) if self.folder and is_own else []

    def batch(self, number: int) -> StoredBatch:
        file = self.files[number]
        if not self._contents and _stamp(file) != self._stamps[number]:
            raise InputError(f"The log in '{self.source}' has changed since it was opened. Open it again.")
        batch = StoredBatch(file, self._contents[number] if self._contents else None)
        batch.notes |= self._notes
        return batch

    def batches(self, doing: str, numbers: Sequence[int] | None = None) -> Iterator[StoredBatch]:
        numbers = range(len(self.files)) if numbers is None else numbers
        return map(self.batch, tqdm(numbers, f"{doing} {self.source.name}", unit="batch", delay=1, leave=False))

    def table(self) -> pd.DataFrame:
        tables = [batch.table() for batch in self.batches("Reading")]
        return pa.concat_tables(tables, promote_options="default").to_pandas()

    def hold_if_under(self, size: int) -> None:
        """Keeps a small log's files in memory, so that they can still be read once they are moved or deleted."""
        if sum(stamp[0] for stamp in self._stamps if stamp) < size:
            self._contents = [file.read_bytes() for file in self.files]


Runs = PathLike | Sequence[PathLike] | Mapping[str, PathLike | Run]


def read_rollouts(run: PathLike) -> pd.DataFrame:
    """Read a run's whole rollout log into memory, with a row for each rollout in the order of training.

    Args:
        run: The `output_dir` of a run with `log_rollouts`.

    Examples:
        >>> read_rollouts("runs/ears").groupby("step")["reward"].mean()
    """
    return open_run(run).table()


def log_files(path: Path) -> list[Path]:
    """The batches of a run's log, in the order of training."""
    return list((batch_files(path / FOLDER) or batch_files(path)).values())


def open_run(run: PathLike | Run) -> Run:
    if isinstance(run, Run):
        return run
    path = Path(run).expanduser()
    if not (files := log_files(path)):
        cause = "Train with log_rollouts set to true" if path.is_dir() else "There is no such folder"
        raise InputError(f"'{run}' has no rollout log. {cause}.")
    return Run(path, files)


def open_runs(runs: Runs) -> dict[str, Run]:
    """Paths are named by the part in which they differ."""
    if isinstance(runs, Mapping):
        named = {str(name): run for name, run in runs.items()}
    else:
        paths = [Path(run).expanduser().resolve() for run in ([runs] if isinstance(runs, str | os.PathLike) else runs)]
        shared = os.path.commonpath([path.parent for path in paths] or [Path()])
        named = {path.relative_to(shared).as_posix(): path for path in paths}
    if not named:
        raise InputError("No run is given.")
    return {name: open_run(run) for name, run in named.items()}


def _stamp(file: Path) -> tuple[int, int] | None:
    with suppress(OSError):
        status = file.stat()
        return status.st_size, status.st_mtime_ns
    return None


def _read_json(file: Path) -> dict[str, Any]:
    with suppress(OSError, ValueError, TypeError):
        return dict(json.loads(file.read_bytes()))
    return {}
