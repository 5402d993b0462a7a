"""Where other trainers keep their rollouts."""

from pathlib import Path

# In order, these find TRL's folder, the files in that folder, ms-swift's file, and verl's file for each step.
_PATTERNS = ("completions/completions_*.parquet", "completions_*.parquet", "completions.jsonl", "[0-9]*.jsonl")


def logged_files(path: Path) -> list[Path]:
    """A file as it is, or a folder's files of rollouts in the order of training."""
    if not path.is_dir():
        return [path] if path.is_file() else []
    for pattern in _PATTERNS:
        found = list(path.glob(pattern))
        if found:
            return sorted(found, key=lambda file: (len(file.name), file.name))
    return []


def output_dir_of(file: Path) -> Path | None:
    """The folder of the TRL or ms-swift run that wrote the file."""
    if not file.name.startswith("completions"):
        return None
    folder = file.absolute().parent
    return folder.parent if folder.name == "completions" else folder


def is_trls_file(file: Path) -> bool:
    return file.match("completions_*.parquet")
