"""`trl-shaping diagnose`."""

import argparse
from collections.abc import Sequence

from .log_flags import ANY_LOG, parse_with_log_flags


def run(parser: argparse.ArgumentParser, arguments: Sequence[str]) -> None:
    parser.add_argument("run", metavar="RUN", help=ANY_LOG)
    options = parse_with_log_flags(parser, arguments)
    from ..analysis import diagnose

    print(diagnose(**vars(options)))
