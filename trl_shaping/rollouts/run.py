"""A run's rollout log, read one batch at a time, and TRL's metrics beside it."""

import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from tqdm.auto import tqdm

from .._utils.errors import InputError, printable
from ..runs.folder import RUN_FILE, read_record
from ..runs.history import History
from ..runs.history_files import is_history_file, read_history
from .correctness import DEFAULT_THRESHOLD, Correctness, find_correctness, is_pass_or_fail
from .log import REWARD_PREFIX, LogHeader, StoredBatch

logger = logging.getLogger(__name__)

PathLike = str | os.PathLike[str]


class Run:
    """The batches that a log had when it was opened.

    Attributes:
        folder: The run's `output_dir`, if it is known.
        total_steps: Takes the place of the batches' own, which an imported log does not know as it is written.
        found_weights: For an imported log, the weights that it was seen to have, with NaN for the others.
        correctness_reward, correct_threshold: Take the place of the run's own, if they are not None.
        warnings: What was left out of the log, or assumed about it.
    """

    def __init__(self, path: Path, files: Iterable[Path], folder: Path | None) -> None:
        self.path = path
        self.folder = folder and folder.absolute()
        self.total_steps: int | None = None
        self.found_weights: dict[str, float] = {}
        self.correctness_reward: str | Sequence[str] | None = None
        self.correct_threshold: float | None = None
        self.warnings: list[str] = []
        self.take_files(files)

    def take_files(self, files: Iterable[Path]) -> None:
        self.files = [file.absolute() for file in files]
        self._stamps = list(map(_stamp, self.files))
        self._contents: list[bytes] = []

    def warn(self, message: str) -> None:
        self.warnings.append(printable(message))
        logger.warning("%s", self.warnings[-1])

    @property
    def record(self) -> dict[str, Any]:
        """The run's run.json, or nothing."""
        return read_record(self.folder / RUN_FILE) if self.folder else {}

    @cached_property
    def history(self) -> History:
        """TRL's metrics, if the run saved any."""
        path = self.path if is_history_file(self.path) else self.folder
        return read_history(path, self.warn) if path and path.exists() else History()

    @property
    def sources(self) -> list[str]:
        sources: set[str] = set()
        for batch in self.batches("Listing sources of"):
            sources.update(batch.by_source())
        return sorted(sources)

    def batch(self, number: int) -> StoredBatch:
        batch = self._as_stored(number)
        rule = self._correctness(batch.header)
        batch.header = replace(batch.header, total_steps=self.total_steps or batch.header.total_steps, correctness=rule)
        batch.has_verdicts = not (rule and rule.is_assumed) or self._is_assumed_rightly
        return batch

    def batches(self, doing: str, numbers: Sequence[int] | None = None) -> Iterator[StoredBatch]:
        numbers = range(len(self.files)) if numbers is None else numbers
        return map(self.batch, tqdm(numbers, f"{doing} {self.path.name}", unit="batch", delay=1, leave=False))

    def table(self) -> pd.DataFrame:
        tables = [batch.table() for batch in self.batches("Reading")]
        return pa.concat_tables(tables, promote_options="default").to_pandas()

    def hold_if_under(self, size: float) -> None:
        """Keeps a small log's files in memory, so that they can still be read once they are moved or deleted."""
        if not self._contents and sum(stamp[0] for stamp in self._stamps if stamp) < size:
            self._contents = [self._unchanged_file(number).read_bytes() for number in range(len(self.files))]

    def _as_stored(self, number: int) -> StoredBatch:
        if self._contents:
            return StoredBatch(self.files[number], self._contents[number])
        return StoredBatch(self._unchanged_file(number))

    @cached_property
    def _is_assumed_rightly(self) -> bool:
        """Whether the reward that is assumed to say what is correct only ever passes or fails a rollout."""
        seen: set[float] = set()
        for batch in map(self._as_stored, range(len(self.files))):
            rule = batch.header.correctness
            if rule:
                scores = batch.grouped(REWARD_PREFIX + rule.rewards[0])
                seen.update(np.unique(scores[~np.isnan(scores)]).tolist())
            # A third value already shows that the reward is graded.
            if len(seen) > 2:
                break
        return is_pass_or_fail(seen, DEFAULT_THRESHOLD)

    def _unchanged_file(self, number: int) -> Path:
        if _stamp(self.files[number]) != self._stamps[number]:
            raise InputError(f"The log in '{self.path}' has changed since it was opened. Open it again.")
        return self.files[number]

    def _correctness(self, header: LogHeader) -> Correctness | None:
        rule = header.correctness
        threshold = self.correct_threshold
        if threshold is None:
            threshold = rule.threshold if rule else DEFAULT_THRESHOLD
        if self.correctness_reward:
            return find_correctness(header.weights, header.roles, self.correctness_reward, threshold)
        if rule is None or self.correct_threshold is None:
            return rule
        return replace(rule, threshold=threshold, is_assumed=False)


def _stamp(file: Path) -> tuple[int, int] | None:
    with suppress(OSError):
        status = file.stat()
        return status.st_size, status.st_mtime_ns
    return None
