"""`trl-shaping recipes`: the configs that come with the package."""

import argparse
import re
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path

from .._utils.errors import InputError
from .._utils.files import atomic_write, require_writable

# In the repository, this is a link to the folder at its root.
CONFIGS = Path(__file__).parent.parent / "configs"
_HEADER = re.compile(r"# (?P<title>.*)\n# Hardware: (?P<hardware>.*)\.\n(?:# Command: (?P<command>.*)\.\n)?")


def run(parser: argparse.ArgumentParser, arguments: Sequence[str]) -> None:
    parser.add_argument("--copy", metavar="FOLDER", type=Path, help="Write the recipes there, to edit and run them.")
    folder = parser.parse_args(arguments).copy
    files = sorted(file.relative_to(CONFIGS) for file in CONFIGS.rglob("*") if file.suffix in (".yaml", ".slurm"))
    if not files:
        raise InputError(f"'{CONFIGS}' has no recipes. Install from a checkout that keeps symbolic links.")
    if folder:
        _copy(files, folder.expanduser())
        print(f"Copied {len(files)} files to {folder}")
        return
    for _, in_folder in groupby(files, key=lambda file: file.parent):
        for file in in_folder:
            entry = _entry(file)
            if entry:
                print(entry)
        print()
    print("To use them, run `trl-shaping recipes --copy configs`, and give one to its command as --config.")


def _entry(file: Path) -> str | None:
    """A recipe's lines in the list, or None for a file that only other recipes read."""
    text = (CONFIGS / file).read_text(encoding="utf-8")
    header = _HEADER.match(text)
    if header is None:
        # A launcher's config or a Slurm script is described by its first comment.
        comment = next(line for line in text.splitlines() if line.startswith("# "))
        return f"{file}\n    {comment[2:]}"
    if not header["command"]:
        return None
    return f"{file}: {header['command']}, on {header['hardware']}\n    {header['title']}"


def _copy(files: Sequence[Path], folder: Path) -> None:
    # Every file is checked before any is written, so that a user's edits are never lost.
    missing = {}
    for file in files:
        target = folder / file
        content = (CONFIGS / file).read_bytes()
        if not target.exists():
            missing[target] = content
        elif not target.is_file() or target.read_bytes() != content:
            raise InputError(f"'{target}' differs from the recipe, so nothing was copied. Choose another folder.")
    for parent in {target.parent for target in missing}:
        require_writable(parent)
    for target, content in missing.items():
        with atomic_write(target) as unfinished:
            unfinished.write_bytes(content)
