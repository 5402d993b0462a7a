"""Finding and opening the files behind a task."""

import glob
import gzip
import zipfile
import zlib
from collections.abc import Collection, Sequence
from pathlib import Path

import datasets
from datasets import Dataset, DownloadManager

from .._utils.decoding import decode
from .._utils.errors import InputError
from .delimited import read_delimited
from .json_rows import read_json
from .roles import HEADER_NAMES
from .rows import MissingSplitError, require_split
from .table import Table, squashed
from .workbooks import read_workbook

_JSON = (".jsonl", ".json", ".ndjson")
_DELIMITED = {".csv": ",", ".tsv": "\t", ".txt": "\t"}
_TEXT_TYPES = (*_DELIMITED, *_JSON)
_SOUGHT_IN_FOLDERS = (*_TEXT_TYPES, ".parquet", ".gz", ".zip")
FILE_TYPES = (*_SOUGHT_IN_FOLDERS, ".arrow", ".xlsx")


def existing(path: str | Path) -> Path:
    path = Path(path).expanduser()
    if not path.exists():
        raise InputError(f"There is no file or folder '{path}'.")
    return path


def is_file_name(name: str) -> bool:
    return Path(name).expanduser().is_file() or name.lower().endswith((*FILE_TYPES, ".xls"))


def is_saved_dataset(path: Path) -> bool:
    return (path / "dataset_dict.json").is_file() or ((path / "state.json").is_file() and any(path.glob("*.arrow")))


def read_file(
    path: Path, *, encoding: str | None = None, header_names: Collection[str] = (), name: str | None = None
) -> Table:
    """The table in a file.

    `header_names` are further names by which to know its header. For a cached download, `name` is the file's real name.
    """
    name = name or str(path)
    header_names = [*HEADER_NAMES, *header_names]
    try:
        if name.lower().endswith(".parquet"):
            return Table(name, Dataset.from_parquet(str(path)))
        if name.lower().endswith(".arrow"):
            return Table(name, datasets.load_dataset("arrow", data_files=glob.escape(str(path)), split="train"))
        if name.lower().endswith(".xlsx"):
            return read_workbook(path, name, header_names)
        suffix, raw = _unpacked(path, name)
    except InputError:
        raise
    except (ValueError, OSError, EOFError, zlib.error, zipfile.BadZipFile, datasets.exceptions.DatasetsError) as error:
        raise InputError(f"Cannot read '{name}': {error.__cause__ or error}") from error
    text = decode(raw, name, encoding)
    if suffix in _JSON:
        return read_json(text, name, header_names)
    return read_delimited(text, name, header_names, _DELIMITED[suffix])


def read_hub(
    hub_id: str,
    split: str,
    config: str | None = None,
    *,
    encoding: str | None = None,
    header_names: Collection[str] = (),
) -> list[Table]:
    """The tables of a Hub id, of a folder laid out as a Hub repository, or of one from `save_to_disk`."""
    try:
        if is_saved_dataset(Path(hub_id).expanduser()):
            saved = datasets.load_from_disk(Path(hub_id).expanduser())
            # A single data set stands for every split, as a single file does.
            if not isinstance(saved, Dataset):
                require_split(hub_id, split, saved)
                saved = saved[split]
            return [Table(hub_id, saved.with_format(None))]
        builder = datasets.load_dataset_builder(hub_id, config)
        splits = {str(name): files for name, files in (builder.config.data_files or {}).items()}
        require_split(hub_id, split, splits)
        if builder.name not in ("csv", "json") or not all(file.lower().endswith(FILE_TYPES) for file in splits[split]):
            return [Table(hub_id, datasets.load_dataset(hub_id, config, split=split))]
        # `datasets` would guess types, and read "None" as missing and "025" as 25.
        copies = DownloadManager().download(list(splits[split]))
    except InputError:
        raise
    except Exception as error:
        # The Hub's clients have no common class of error.
        raise InputError(f"Cannot load the data set '{hub_id}': {error}") from error
    return [
        read_file(Path(copy), encoding=encoding, header_names=header_names, name=file)
        for file, copy in zip(splits[split], copies, strict=True)
    ]


def local_files(path: Path, keywords: Sequence[str], split: str | None, foreign: Collection[str]) -> list[Path]:
    """A file as it is. From a folder, the files named for the first keyword that any is, or else for no other task.

    Args:
        split: If the task has several, the one that the files must be named for.
        foreign: The keywords of the other tasks.
    """
    if path.is_file():
        return [path]
    names = {}
    for file in sorted(path.rglob("*")):
        relative = file.relative_to(path)
        is_data = file.suffix.lower() in _SOUGHT_IN_FOLDERS and file.suffix.lower() != ".txt"
        is_hidden = "/." in f"/{relative}"
        if is_data and not is_hidden and "datasetinfo" not in squashed(str(relative)):
            names[file] = squashed(str(relative))

    for keyword in keywords:
        files = [file for file, name in names.items() if keyword in name]
        if files:
            break
    else:
        files = [file for file, name in names.items() if not any(word in name for word in foreign)]
    for_split = [file for file in files if (split or "test") in names[file]]
    if split or for_split:
        files = for_split
    if not files:
        raise MissingSplitError(f"'{path}' holds no file of {keywords[0]}" + (f"'s {split} split." if split else "."))
    shallowest = min(len(file.parts) for file in files)
    return [file for file in files if len(file.parts) == shallowest]


def _unpacked(path: Path, name: str) -> tuple[str, bytes]:
    """The file's kind and its bytes, from inside a .gz or a .zip too."""
    suffix = Path(name).suffix.lower()
    if suffix == ".zip":
        with zipfile.ZipFile(path) as archive:
            members = [m for m in archive.namelist() if m.lower().endswith(_TEXT_TYPES) and "__MACOSX" not in m]
            if len(members) != 1:
                raise InputError(f"'{name}' must hold one data file, but holds {len(members)}.")
            return Path(members[0]).suffix.lower(), archive.read(members[0])
    kind = Path(Path(name).stem).suffix.lower() if suffix == ".gz" else suffix
    if kind not in _TEXT_TYPES:
        raise InputError(
            f"Cannot read '{name}'. Save it as CSV, TSV, JSON, JSON Lines, Parquet, Arrow or .xlsx, with that ending."
        )
    return kind, gzip.decompress(path.read_bytes()) if suffix == ".gz" else path.read_bytes()
