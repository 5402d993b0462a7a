"""The rollout log's files: one Parquet file for each generated batch. docs/analysis.md gives the format."""

import json
import re
from collections.abc import Collection, Mapping
from itertools import count
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from .._utils.errors import InputError
from .._utils.files import written_whole
from .versions import require_readable

FOLDER = "rollouts"
FORMAT_VERSION = 2
REWARD_PREFIX = "rewards/"
_NOTES_KEY = b"trl_shaping_rollouts"
_FILE = re.compile(r"step-(\d+)-(\d+)\.parquet")


def batch_files(folder: Path) -> dict[tuple[int, int], Path]:
    """By step, and by the batch's number within that step."""
    matches = filter(None, (_FILE.fullmatch(path.name) for path in folder.glob("step-*.parquet")))
    return dict(sorted(((int(match[1]), int(match[2])), folder / match[0]) for match in matches))


def rewind(folder: Path, step: int) -> None:
    """A resumed run makes the batches from `step` on again. A new run moves an earlier run's log aside."""
    later = [path for (own_step, _), path in batch_files(folder).items() if own_step >= step]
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
        file.write_text("\n".join([*lines, pattern, ""]))


def write_batch(folder: Path, step: int, number: int, columns: Mapping[str, Any], notes: Mapping[str, Any]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    metadata = {_NOTES_KEY: json.dumps({"format_version": FORMAT_VERSION, **notes})}
    with written_whole(folder / f"step-{step:07d}-{number:03d}.parquet") as file:
        pq.write_table(pa.table(dict(columns), metadata=metadata), file, compression="zstd")


def read_batch(path: Path, columns: Collection[str] | None = None) -> tuple[pa.Table, dict[str, Any]]:
    """With `columns`, it reads only those and the rewards of each function."""
    try:
        with pq.ParquetFile(path) as file:
            names = file.schema_arrow.names
            wanted = [name for name in names if columns is None or name in columns or name.startswith(REWARD_PREFIX)]
            table = file.read(wanted, use_threads=False)
        notes = json.loads((table.schema.metadata or {})[_NOTES_KEY])
    except (OSError, ValueError, KeyError) as error:
        raise InputError(f"'{path}' is not a whole file of a rollout log: {error}") from error
    require_readable(path, notes.get("format_version"), FORMAT_VERSION)
    if notes["format_version"] == 1 and "trained" not in names:  # a method may have recorded that name
        table = table.append_column("trained", pa.repeat(True, len(table)))
    return table, notes
