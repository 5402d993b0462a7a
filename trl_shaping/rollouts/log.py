"""The rollout log's writer and reader: one Parquet file a batch. docs/reference/formats.md has the format."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, fields, replace
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from .._utils.errors import InputError
from .._utils.files import atomic_write, remove_unfinished, write_text_atomically
from ..runs.folder import RUN_FILE, read_record
from ..runs.versions import require_readable
from .correctness import Correctness, Roles, find_correctness, guessed_roles, role_by_name

FOLDER = "rollouts"
FORMAT_VERSION = 4
REWARD_PREFIX = "rewards/"
EXPLANATION_PREFIX = "explanations/"
# TRL's async trainer adds a reward of this name, which only a subclass fills in.
TRL_ASYNC_REWARD = "rollout"
_HEADER_KEY = b"trl_shaping_rollouts"
_FILE = re.compile(r"step-(\d+)-(\d+)\.parquet")


@dataclass(frozen=True, kw_only=True)
class LogHeader:
    """What a file of the log says of its batch and its run.

    Attributes:
        weights: By the rewards' names.
        trained_groups: How many groups, from the first on, were trained on. None stands for all.
        correctness: None if the run had no such rule.
        normalizes: The run had TRL's "normalize_then_sum".
        methods: Each method's name and settings. None if they do not explain the advantages.
        token_method: The class's name of a method that changed the advantages again, for each token.
        top_k: The k of the uncertainty.
        shaped_one_at_a_time: The groups met the methods one by one, in the async trainer.
        is_imported: The rows come from another trainer's log, or from a file.
    """

    format_version: int = FORMAT_VERSION
    group_size: int
    weights: Mapping[str, float]
    trained_groups: int | None = None
    total_steps: int = 1
    logged_every: int = 1
    roles: Roles = field(default_factory=dict)
    correctness: Correctness | None = None
    scale_rewards: str = "group"
    normalizes: bool = False
    methods: Sequence[Mapping[str, Any]] | None = None
    token_method: str | None = None
    top_k: int | None = None
    embedding_model: str | None = None
    answers_are_maths: bool = False
    metrics: Mapping[str, float] = field(default_factory=dict)
    shaped_one_at_a_time: bool = False
    is_imported: bool = False


def guessed_header(weights: Mapping[str, float], **known: Any) -> LogHeader:
    """A header for rows that do not say what their rewards are, so that we must go by the names."""
    roles = guessed_roles(weights)
    rule = find_correctness(weights, roles)
    if rule and not role_by_name(rule.rewards[0]):
        rule = replace(rule, is_assumed=True)
    guesses: dict[str, Any] = {"roles": roles, "correctness": rule}
    return LogHeader(weights=weights, **guesses | known)


class LogWriter:
    """Adds a run's batches to its log, and numbers the files and the groups of each step."""

    def __init__(self, run: Path, first_step: int) -> None:
        """A resumed run makes the batches from `first_step` on again. A new run moves an earlier run's log aside."""
        self._folder = run / FOLDER
        self._files: Counter[int] = Counter()
        self._groups: Counter[int] = Counter()
        remove_unfinished(self._folder)
        later = [path for (step, _), path in batch_files(self._folder).items() if step >= first_step]
        if later and first_step == 0:
            names = (run / f"{FOLDER}.{number}" for number in count(1))
            self._folder.rename(next(name for name in names if not name.exists()))
            return
        for path in reversed(later):
            path.unlink()

    def write(self, step: int, header: LogHeader, table: pa.Table) -> Path:
        first_group = self._groups[step]
        columns = {
            "step": [step] * len(table),
            "group": [first_group + row // header.group_size for row in range(len(table))],
            **dict(zip(table.column_names, table.columns, strict=True)),
        }
        path = write_batch(self._folder, step, self._files[step], columns, header)
        self._files[step] += 1
        self._groups[step] += len(table) // header.group_size
        return path


def write_batch(folder: Path, step: int, number: int, columns: Mapping[str, object], header: LogHeader) -> Path:
    path = folder / f"step-{step:07d}-{number:03d}.parquet"
    table = pa.table(dict(columns), metadata={_HEADER_KEY: json.dumps(asdict(header))})
    with atomic_write(path) as file:
        pq.write_table(table, file, compression="zstd")
    return path


def text_array(values: Iterable[str | None]) -> pa.Array:
    """A completion can end in half a surrogate pair, which Parquet's UTF-8 cannot hold."""
    return pa.array([value and value.encode(errors="replace").decode() for value in values], pa.string())


def keep_off_the_hub(run: Path) -> None:
    """The log holds the training data. `push_to_hub` uploads every file that .gitignore does not name."""
    file = run / ".gitignore"
    pattern = f"{FOLDER}*/"
    lines = file.read_text(encoding="utf-8").splitlines() if file.exists() else []
    if pattern not in lines:
        write_text_atomically(file, "\n".join([*lines, pattern, ""]))


def batch_files(folder: Path) -> dict[tuple[int, int], Path]:
    """The log's files in order, by their step and their number within that step."""
    files = {}
    for path in folder.glob("step-*.parquet"):
        match = _FILE.fullmatch(path.name)
        if match:
            files[int(match[1]), int(match[2])] = path
    return dict(sorted(files.items()))


class StoredBatch:
    """One file of a log, in whole groups of one size. A column is read when it is first asked for.

    A file of an older version is upgraded here, so that no reader needs to know the versions.

    Attributes:
        has_verdicts: False if the run's rule for correctness was assumed, and its reward turned out to be graded.
    """

    def __init__(self, path: Path, content: bytes | None = None) -> None:
        self._path = path
        self._columns: dict[str, pa.ChunkedArray] = {}
        with self._reading():
            self._file = pq.ParquetFile(path if content is None else pa.BufferReader(content))
            stored = json.loads((self._file.schema_arrow.metadata or {})[_HEADER_KEY])
        require_readable(path, stored.get("format_version"), FORMAT_VERSION)
        self.schema = self._file.schema_arrow.remove_metadata()
        self.reward_names = [
            name.removeprefix(REWARD_PREFIX) for name in self.schema.names if name.startswith(REWARD_PREFIX)
        ]
        self.header = self._upgrade(stored)
        self.has_verdicts = True
        self.names: list[str] = self.schema.names
        self.group_size = self.header.group_size
        self.group_count: int = self._file.metadata.num_rows // self.group_size

    @property
    def step(self) -> int:
        return int(self.column("step")[0].as_py())

    def column(self, name: str) -> pa.ChunkedArray:
        if name not in self._columns:
            with self._reading():
                self._columns[name] = self._file.read([name], use_threads=False)[name]
        return self._columns[name]

    def grouped(self, name: str) -> NDArray[Any]:
        """A column shaped [groups, group_size], with NaN for a number that is null or that the batch lacks."""
        if name not in self.names:
            return self.unknown()
        return self.column(name).to_numpy().reshape(-1, self.group_size)

    def judged(self) -> tuple[NDArray[np.floating], NDArray[np.floating]]:
        """By group: each rollout's score from the correctness reward, and its verdict. Both are NaN if it has none."""
        rule = self.header.correctness
        if rule is None or not self.has_verdicts:
            return self.unknown(), self.unknown()
        by_function = {name: self.grouped(REWARD_PREFIX + name) for name in rule.rewards}
        return rule.scores(by_function), rule.verdicts(by_function)

    def by_source(self) -> dict[str, NDArray[np.bool_]]:
        """For each source, a mask of its groups. There is none if the log has no sources."""
        sources = self.grouped("source")[:, 0] if "source" in self.names else np.empty(0)
        return {str(source): sources == source for source in set(sources) - {None}}

    def unknown(self) -> NDArray[np.float32]:
        return np.full((self.group_count, self.group_size), np.nan, np.float32)

    def of_group(self, name: str, group: int) -> list[Any]:
        """One group's values, with None for those that are null or that the batch lacks."""
        size = self.group_size
        if name not in self.names:
            return [None] * size
        return list(self.column(name).slice(group * size, size).to_pylist())

    def table(self) -> pa.Table:
        return pa.table(list(map(self.column, self.names)), schema=self.schema)

    def _upgrade(self, stored: dict[str, Any]) -> LogHeader:
        version = stored["format_version"]
        rows = self._file.metadata.num_rows
        known = {declared.name: stored[declared.name] for declared in fields(LogHeader) if declared.name in stored}
        if known.pop("correctness", None):
            known["correctness"] = Correctness(**stored["correctness"])
        if version == 1:
            # It kept the weights only in run.json, and trained on every rollout. A method may have recorded "trained".
            weights = read_record(self._path.parent.parent / RUN_FILE).get("reward_weights", {})
            known["weights"] = {name: weights.get(name, 1.0) for name in self.reward_names}
            if "trained" not in self.schema.names:
                self.schema = self.schema.append(pa.field("trained", pa.bool_()))
                self._columns["trained"] = pa.chunked_array([pa.repeat(True, rows)])
        if version < 3:
            return guessed_header(**known)
        is_async = version == 3 and stored.get("shaped_one_at_a_time") and TRL_ASYNC_REWARD in self.reward_names
        if is_async and self.column(REWARD_PREFIX + TRL_ASYNC_REWARD).null_count == rows:
            # Version 3 gave this column a weight, although it is empty and was never meant as a reward.
            known["weights"] = {**known["weights"], TRL_ASYNC_REWARD: 0.0}
        # Version 3 did not store whether its rule was assumed. The default rule for the same rewards says so.
        if version == 3:
            default = find_correctness(known["weights"], known["roles"])
            if known.get("correctness") == default:
                known["correctness"] = default
        return LogHeader(**known)

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError, KeyError) as error:
            raise InputError(f"'{self._path}' is not a whole file of a rollout log: {error}") from error
