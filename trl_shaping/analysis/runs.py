"""A run's rollout log, read one batch at a time."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
from tqdm.auto import tqdm

from .._utils.errors import InputError, require_known
from .._utils.names import as_list
from ..rollouts.log import StoredBatch
from ..runs.checkpoints import STATE_FILE, checkpoints, is_replaced
from ..runs.record import RUN_FILE
from ..symptoms.correctness import correctness_rule

PathLike = str | os.PathLike[str]


class Run:
    """The batches that a log had when it was opened. `notes` take the place of those that each batch has.

    Attributes:
        folder: The run's `output_dir`, if it is known.
        correctness: Any fields of `Correctness` that take the place of the run's.
    """

    def __init__(
        self, source: Path, files: Iterable[Path], folder: Path | None, notes: Mapping[str, Any] | None = None
    ) -> None:
        self.source, self.files, self._notes = source, [file.absolute() for file in files], notes or {}
        self.folder = folder and folder.absolute()
        self.correctness: dict[str, Any] = {}
        self._stamps = list(map(_stamp, self.files))
        self._contents: list[bytes] = []

    @property
    def record(self) -> dict[str, Any]:
        """The run's run.json, or nothing."""
        return _read_json(self.folder / RUN_FILE) if self.folder else {}

    @property
    def trl_history(self) -> list[dict[str, Any]]:
        """TRL's logs, from the folder or from its latest checkpoint, whichever has more."""
        folders = [self.folder, *(path for _, path in sorted(checkpoints(self.folder).items()))] if self.folder else []
        saved = [folder for folder in folders if (folder / STATE_FILE).exists() and not is_replaced(folder)]
        histories = (_read_json(folder / STATE_FILE).get("log_history", []) for folder in saved[:1] + saved[1:][-1:])
        return list(max(histories, key=len, default=[]))

    @property
    def sources(self) -> list[str]:
        return sorted({source for batch in self.batches("Listing sources of") for source in batch.by_source()})

    def batch(self, number: int) -> StoredBatch:
        file = self.files[number]
        if not self._contents and _stamp(file) != self._stamps[number]:
            raise InputError(f"The log in '{self.source}' has changed since it was opened. Open it again.")
        batch = StoredBatch(file, self._contents[number] if self._contents else None)
        batch.notes |= self._notes
        if batch.notes["format_version"] == 1:  # it kept the weights only in run.json
            batch.notes["weights"] = self.record.get("reward_weights")
        for name in as_list(self.correctness.get("reward", [])):
            require_known("correctness_reward", name, batch.reward_names)
        if "reward" in self.correctness:
            self.correctness["is_exclusive"] = False
        rule = correctness_rule(batch.notes, batch.reward_names) if self.correctness else None
        if rule or "reward" in self.correctness:
            batch.notes["correctness"] = (asdict(rule) if rule else {}) | self.correctness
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


def _stamp(file: Path) -> tuple[int, int] | None:
    with suppress(OSError):
        status = file.stat()
        return status.st_size, status.st_mtime_ns
    return None


def _read_json(file: Path) -> dict[str, Any]:
    with suppress(OSError, ValueError, TypeError):
        return dict(json.loads(file.read_bytes()))
    return {}
