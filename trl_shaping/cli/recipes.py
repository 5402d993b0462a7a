"""`trl-shaping recipes`: the configs that come with the package."""

import argparse
import re
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path

from .._utils.errors import InputError
from .._utils.files import atomic_write, require_writable

CONFIGS = Path(__file__).parent.parent / "configs"  # in the repository, a link to the folder at its root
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
        print(*filter(None, map(_entry, in_folder)), sep="\n", end="\n\n")
    print("To use them, run `trl-shaping recipes --copy configs`, and give one to its command as --config.")


def _entry(file: Path) -> str | None:
    """None for a file that only other recipes read."""
    text = (CONFIGS / file).read_text(encoding="utf-8")
    if header := _HEADER.match(text):
        return header["command"] and "{}: {command}, on {hardware}\n    {title}".format(file, **header.groupdict())
    return f"{file}\n    {next(line[2:] for line in text.splitlines() if line.startswith('# '))}"


def _copy(files: Sequence[Path], folder: Path) -> None:
    contents = {folder / file: (CONFIGS / file).read_bytes() for file in files}
    missing = {target: content for target, content in contents.items() if not target.exists()}
    for target, content in contents.items():
        if target not in missing and not (target.is_file() and target.read_bytes() == content):
            raise InputError(f"'{target}' differs from the recipe, so nothing was copied. Choose another folder.")
    for parent in {target.parent for target in missing}:
        require_writable(parent)
    for target, content in missing.items():
        with atomic_write(target) as unfinished:
            unfinished.write_bytes(content)
