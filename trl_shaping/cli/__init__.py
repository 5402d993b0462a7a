"""The `trl-shaping` command. A command's module is imported only when it runs, so that help is quick."""

import argparse
import sys
from collections.abc import Sequence
from importlib import import_module

from .. import __version__
from .._names import InputError, require_known
from .usage import COMMANDS

__all__ = ["main"]


def main(argv: Sequence[str] | None = None) -> None:
    arguments = list(sys.argv[1:] if argv is None else argv)
    if not arguments or arguments[0].startswith("-"):
        parser = argparse.ArgumentParser("trl-shaping", description="Reward and advantage shaping for TRL's GRPO.")
        parser.add_argument("--version", action="version", version=__version__)
        commands = parser.add_subparsers(metavar="COMMAND", required=True)
        for name, usage in COMMANDS.items():
            commands.add_parser(name, help=usage.summary)
        parser.parse_args(arguments or ["--help"])
    command, *rest = arguments
    try:
        require_known("command", command, COMMANDS)
        if {"-h", "--help"} & set(rest):
            print(COMMANDS[command].help(command))
        else:
            import_module(f".{command.replace('-', '_')}", __name__).run(rest)
    except InputError as error:
        print(f"trl-shaping: error: {error}", file=sys.stderr)
        raise SystemExit(2) from error
