"""`trl-shaping report`."""

import argparse
from collections.abc import Sequence

from ..analysis import write_report


def run(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser("trl-shaping report", allow_abbrev=False)
    parser.add_argument("runs", nargs="+", metavar="RUN")
    parser.add_argument("--output", default="report.html")
    options = parser.parse_args(arguments)
    print(f"Saved to {write_report(options.runs, options.output)}")
