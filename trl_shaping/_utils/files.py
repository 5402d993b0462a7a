"""Looking for files, and writing them so that a kill or a full disk leaves the old ones or the new ones."""

import errno
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from .errors import InputError

# The dot makes the readers of a Parquet folder skip it.
_UNFINISHED = ".unfinished-"
# Faults are known by their text, because safetensors, tokenizers and torch raise no OSError. torch does not even name
# the cause.
_STORAGE_FAULTS = {
    **{text: text for text in map(os.strerror, (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES))},
    **dict.fromkeys(("iostream error", "file write failed"), "A file was cut short, as on a full disk,"),
}


def holds(folder: Path, patterns: Iterable[str]) -> bool:
    return any(any(folder.glob(pattern)) for pattern in patterns)


@contextmanager
def writing_in(folder: Path) -> Iterator[None]:
    """Names the folder on any error, for `storage_fault`. A failed write seldom names its file."""
    try:
        yield
    except Exception as error:
        error.add_note(f"while writing in '{folder}'")
        raise


@contextmanager
def files_written_whole(folder: Path) -> Iterator[Path]:
    """Gives an empty folder to write in. Its files move into `folder` if the block succeeds, and otherwise go."""
    folder.mkdir(parents=True, exist_ok=True)
    with writing_in(folder), tempfile.TemporaryDirectory(prefix=_UNFINISHED, dir=folder) as staging:
        yield Path(staging)
        for file in sorted(path for path in Path(staging).rglob("*") if path.is_file()):
            target = folder / file.relative_to(staging)
            target.parent.mkdir(parents=True, exist_ok=True)
            file.replace(target)


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Gives a temporary path to write to. The file takes the place of `path` only if the block succeeds."""
    path = path.resolve() if path.is_symlink() else path
    with files_written_whole(path.parent) as staging:
        yield staging / path.name


def write_text_atomically(path: Path, text: str) -> None:
    with atomic_write(path) as unfinished:
        unfinished.write_text(text, encoding="utf-8")


def remove_unfinished(folder: Path) -> None:
    """Clears what a kill left of a write. Only the folder's one writer may call this."""
    for staging in folder.glob(f"{_UNFINISHED}*"):
        shutil.rmtree(staging, ignore_errors=True)


def require_writable(folder: Path, size: int = 0) -> None:
    """Tries a small write, and checks for `size` free bytes, before the work that would be lost. It makes nothing."""
    try:
        nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists())
        with tempfile.TemporaryFile(prefix=_UNFINISHED, dir=nearest) as trial:
            trial.write(b"0")
        disk = shutil.disk_usage(nearest)
    except OSError as error:
        raise InputError(f"Cannot write in '{folder}': {error.strerror}.") from error
    # A mounted bucket may report no size at all.
    if disk.total and disk.free < size:
        raise InputError(f"'{folder}' has {disk.free / 1e6:,.1f} MB free, but saving takes {size / 1e6:,.1f} MB.")


def storage_fault(error: BaseException | None) -> str | None:
    """A one-line message if a full disk or a folder's permissions caused the error, and otherwise None."""
    places: list[str] = []
    while error is not None:
        places += [note for note in getattr(error, "__notes__", ()) if note.startswith("while writing")]
        for sign, cause in _STORAGE_FAULTS.items():
            if sign not in str(error):
                continue
            if isinstance(error, OSError) and error.filename:
                places.append(f"at '{error.filename}'")
            return " ".join([cause, *places[:1]]).rstrip(",") + "."
        error = error.__cause__ or error.__context__
    return None
