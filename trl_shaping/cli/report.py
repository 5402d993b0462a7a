"""`trl-shaping report`."""

import argparse
from collections.abc import Sequence

from .log_flags import ANY_LOG, parse_with_log_flags


def run(parser: argparse.ArgumentParser, arguments: Sequence[str]) -> None:
    parser.add_argument("runs", nargs="+", metavar="RUN", help=f"{ANY_LOG} Or a sweep's folder.")
    parser.add_argument("--output", default="report.html", help="The page. By default %(default)s.")
    options = parse_with_log_flags(parser, arguments)
    from ..analysis import write_report

    print(f"Saved to {write_report(**vars(options))}")
