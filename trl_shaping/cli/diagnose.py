"""`trl-shaping diagnose`."""

import argparse
import json
from collections.abc import Sequence

from .log_flags import ANY_LOG, parse_with_log_flags


def run(parser: argparse.ArgumentParser, arguments: Sequence[str]) -> None:
    parser.add_argument("run", metavar="RUN", help=f"{ANY_LOG} Or a trainer_state.json, or TensorBoard's event file.")
    parser.add_argument("--all", action="store_true", help="Also give the evidence on troubles that were not found.")
    parser.add_argument("--json", action="store_true", help="Print the whole diagnosis as JSON.")
    options = vars(parse_with_log_flags(parser, arguments))
    in_full = options.pop("all")
    as_json = options.pop("json")
    from ..analysis import diagnose

    diagnosis = diagnose(**options)
    print(json.dumps(diagnosis.to_dict(), indent=1) if as_json else diagnosis.as_text(in_full))
