"""The rollout log's files: one Parquet file for each generated batch. docs/reference/formats.md has the format."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import accumulate, chain, count
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from .._utils.errors import InputError
from .._utils.files import remove_unfinished, write_whole_text, written_whole
from ..runs.versions import require_readable

FOLDER = "rollouts"
FORMAT_VERSION = 4
REWARD_PREFIX = "rewards/"
_NOTES_KEY = b"trl_shaping_rollouts"
_FILE = re.compile(r"step-(\d+)-(\d+)\.parquet")


def batch_files(folder: Path) -> dict[tuple[int, int], Path]:
    """By step, and by the batch's number within that step."""
    matches = filter(None, (_FILE.fullmatch(path.name) for path in folder.glob("step-*.parquet")))
    return dict(sorted(((int(match[1]), int(match[2])), folder / match[0]) for match in matches))


def rewind(folder: Path, step: int) -> None:
    """A resumed run makes the batches from `step` on again. A new run moves an earlier run's log aside."""
    remove_unfinished(folder)
    later = [path for (logged_at, _), path in batch_files(folder).items() if logged_at >= step]
    if later and step == 0:
        folder.rename(next(aside for n in count(1) if not (aside := folder.with_name(f"{folder.name}.{n}")).exists()))
        return
    for path in reversed(later):
        path.unlink()


def keep_off_the_hub(run: Path) -> None:
    """The log holds the training data. `push_to_hub` uploads every file that .gitignore does not name."""
    file, pattern = run / ".gitignore", f"{FOLDER}*/"
    lines = file.read_text().splitlines() if file.exists() else []
    if pattern not in lines:
        write_whole_text(file, "\n".join([*lines, pattern, ""]))


def text_array(values: Iterable[str | None]) -> pa.Array:
    """A completion can end in half a surrogate pair, which Parquet's UTF-8 cannot hold."""
    return pa.array([value and value.encode(errors="replace").decode() for value in values], pa.string())


def transcript_array(episodes: Sequence[Sequence[tuple[str, str, int]]]) -> pa.Array:
    """For each rollout, a list of its turns' `observation`, `text` and `length`."""
    observations, texts, lengths = zip(*chain(*episodes), strict=True)
    fields = {"observation": text_array(observations), "text": text_array(texts), "length": pa.array(lengths)}
    turns = pa.StructArray.from_arrays(list(fields.values()), list(fields))
    return pa.ListArray.from_arrays([0, *accumulate(map(len, episodes))], turns)


def write_batch(folder: Path, step: int, number: int, columns: Mapping[str, Any], notes: Mapping[str, Any]) -> Path:
    metadata = {_NOTES_KEY: json.dumps({"format_version": FORMAT_VERSION, **notes})}
    with written_whole(path := folder / f"step-{step:07d}-{number:03d}.parquet") as file:
        pq.write_table(pa.table(dict(columns), metadata=metadata), file, compression="zstd")
    return path


class StoredBatch:
    """One file of a log, in whole groups of one size. A column is read when it is first asked for."""

    def __init__(self, path: Path, content: bytes | None = None) -> None:
        self._path, self._columns = path, dict[str, pa.ChunkedArray]()
        with self._reading():
            self._file = pq.ParquetFile(path if content is None else pa.BufferReader(content))
            stored = self._file.schema_arrow
            self.notes: dict[str, Any] = json.loads((stored.metadata or {})[_NOTES_KEY])
        require_readable(path, self.notes.get("format_version"), FORMAT_VERSION)
        self.schema, rows = stored.remove_metadata(), self._file.metadata.num_rows
        if self.notes["format_version"] == 1 and "trained" not in stored.names:  # a method may have recorded that name
            self.schema = self.schema.append(pa.field("trained", pa.bool_()))
            self._columns["trained"] = pa.chunked_array([pa.repeat(True, rows)])
        self.names: list[str] = self.schema.names
        self.reward_names = [name.removeprefix(REWARD_PREFIX) for name in self.names if name.startswith(REWARD_PREFIX)]
        self.group_size: int = self.notes["group_size"]
        self.group_count: int = rows // self.group_size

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
        return self.column(name).to_numpy().reshape(-1, self.group_size) if name in self.names else self.unknown()

    def by_source(self) -> dict[str, NDArray[Any]]:
        """For each source, which groups are its. Empty if the log has no sources."""
        sources = self.grouped("source")[:, 0] if "source" in self.names else np.empty(0)
        return {str(source): sources == source for source in set(sources) - {None}}

    def unknown(self) -> NDArray[Any]:
        return np.full((self.group_count, self.group_size), np.nan, np.float32)

    def of_group(self, name: str, group: int) -> list[Any]:
        """One group's values, with None for those that are null or that the batch lacks."""
        size = self.group_size
        return list(self.column(name).slice(group * size, size).to_pylist()) if name in self.names else [None] * size

    def table(self) -> pa.Table:
        return pa.table(list(map(self.column, self.names)), schema=self.schema)

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError, KeyError) as error:
            raise InputError(f"'{self._path}' is not a whole file of a rollout log: {error}") from error
