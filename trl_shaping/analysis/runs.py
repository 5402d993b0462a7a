"""Rollouts in memory, from a run's log."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
from tqdm.auto import tqdm

from .._utils.errors import InputError
from ..runs.rollout_log import FOLDER, REWARD_PREFIX, batch_files, read_batch

PathLike = str | os.PathLike[str]


@dataclass(frozen=True)
class Run:
    """A row for each rollout. Each batch is a stretch of rows in whole groups of one size, with its notes."""

    source: Path
    rows: pd.DataFrame
    batches: list[tuple[slice, dict[str, Any]]]

    @property
    def reward_names(self) -> list[str]:
        return [name.removeprefix(REWARD_PREFIX) for name in self.rows if name.startswith(REWARD_PREFIX)]

    def groups(self) -> Iterator[slice]:
        for rows, notes in self.batches:
            size = notes["group_size"]
            yield from (slice(start, start + size) for start in range(rows.start, rows.stop, size))


Runs = PathLike | Sequence[PathLike] | Mapping[str, PathLike | Run]


def read_rollouts(run: PathLike) -> pd.DataFrame:
    """A run's rollout log, with a row for each rollout in the order of training."""
    return read_run(run).rows


def has_rollout_log(path: Path) -> bool:
    return bool(batch_files(path / FOLDER) or batch_files(path))


def log_files(run: PathLike) -> list[Path]:
    """The batches of a run's log, in the order of training."""
    path = Path(run).expanduser()
    files = batch_files(path / FOLDER) or batch_files(path)
    if not files:
        cause = "Train with log_rollouts set to true" if path.is_dir() else "There is no such folder"
        raise InputError(f"'{run}' has no rollout log. {cause}.")
    return list(files.values())


def read_run(run: PathLike | Run) -> Run:
    if isinstance(run, Run):
        return run
    path, tables, batches, start = Path(run).expanduser(), [], [], 0
    for file in tqdm(log_files(run), f"Reading {path.name}", unit="batch", delay=2):
        table, notes = read_batch(file)
        tables.append(table.replace_schema_metadata())
        batches.append((slice(start, start + len(table)), notes))
        start += len(table)
    return Run(path, pa.concat_tables(tables, promote_options="default").to_pandas(), batches)


def read_runs(runs: Runs) -> dict[str, Run]:
    """Paths are named by the part in which they differ."""
    if isinstance(runs, Mapping):
        return {str(name): read_run(run) for name, run in runs.items()}
    paths = list(
        dict.fromkeys(
            Path(run).expanduser().resolve() for run in ([runs] if isinstance(runs, str | os.PathLike) else runs)
        )
    )
    if not paths:
        raise InputError("No run is given.")
    shared = Path(os.path.commonpath([path.parent for path in paths]))
    return {path.relative_to(shared).as_posix(): read_run(path) for path in paths}
