"""A run's rollout log, read one batch at a time, and TRL's metrics beside it."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
from tqdm.auto import tqdm

from .._utils.errors import InputError
from ..runs.folder import RUN_FILE, STATE_FILE, checkpoints, is_replaced, read_record
from .correctness import DEFAULT_THRESHOLD, Correctness, find_correctness
from .log import LogHeader, StoredBatch

PathLike = str | os.PathLike[str]


class Run:
    """The batches that a log had when it was opened.

    Attributes:
        folder: The run's `output_dir`, if it is known.
        total_steps: Takes the place of the batches' own, which an imported log does not know as it is written.
        correctness_reward, correct_threshold: Take the place of the run's own, if they are not None.
    """

    def __init__(
        self, source: Path, files: Iterable[Path], folder: Path | None, total_steps: int | None = None
    ) -> None:
        self.source = source
        self.files = [file.absolute() for file in files]
        self.folder = folder and folder.absolute()
        self.total_steps = total_steps
        self.correctness_reward: str | Sequence[str] | None = None
        self.correct_threshold: float | None = None
        self._stamps = list(map(_stamp, self.files))
        self._contents: list[bytes] = []

    @property
    def record(self) -> dict[str, Any]:
        """The run's run.json, or nothing."""
        return read_record(self.folder / RUN_FILE) if self.folder else {}

    @property
    def trl_history(self) -> list[dict[str, Any]]:
        """TRL's logs, from the folder or from its latest checkpoint, whichever has more."""
        if self.folder is None:
            return []
        folders = [self.folder, *(path for _, path in sorted(checkpoints(self.folder).items()))]
        saved = [folder for folder in folders if (folder / STATE_FILE).exists() and not is_replaced(folder)]
        histories = [read_record(folder / STATE_FILE).get("log_history", []) for folder in saved[:1] + saved[1:][-1:]]
        return list(max(histories, key=len, default=[]))

    @property
    def sources(self) -> list[str]:
        return sorted({source for batch in self.batches("Listing sources of") for source in batch.by_source()})

    def batch(self, number: int) -> StoredBatch:
        if self._contents:
            batch = StoredBatch(self.files[number], self._contents[number])
        else:
            batch = StoredBatch(self._unchanged_file(number))
        total_steps = self.total_steps or batch.header.total_steps
        batch.header = replace(batch.header, total_steps=total_steps, correctness=self._correctness(batch.header))
        return batch

    def batches(self, doing: str, numbers: Sequence[int] | None = None) -> Iterator[StoredBatch]:
        numbers = range(len(self.files)) if numbers is None else numbers
        return map(self.batch, tqdm(numbers, f"{doing} {self.source.name}", unit="batch", delay=1, leave=False))

    def table(self) -> pd.DataFrame:
        tables = [batch.table() for batch in self.batches("Reading")]
        return pa.concat_tables(tables, promote_options="default").to_pandas()

    def hold_if_under(self, size: float) -> None:
        """Keeps a small log's files in memory, so that they can still be read once they are moved or deleted."""
        if not self._contents and sum(stamp[0] for stamp in self._stamps if stamp) < size:
            self._contents = [self._unchanged_file(number).read_bytes() for number in range(len(self.files))]

    def _unchanged_file(self, number: int) -> Path:
        if _stamp(self.files[number]) != self._stamps[number]:
            raise InputError(f"The log in '{self.source}' has changed since it was opened. Open it again.")
        return self.files[number]

    def _correctness(self, header: LogHeader) -> Correctness | None:
        rule = header.correctness
        threshold = self.correct_threshold
        if threshold is None:
            threshold = rule.threshold if rule else DEFAULT_THRESHOLD
        if self.correctness_reward:
            return find_correctness(header.weights, header.roles, self.correctness_reward, threshold)
        return rule and replace(rule, threshold=threshold)


def _stamp(file: Path) -> tuple[int, int] | None:
    with suppress(OSError):
        status = file.stat()
        return status.st_size, status.st_mtime_ns
    return None
