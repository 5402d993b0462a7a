"""`trl-shaping diagnose`."""

import argparse
from collections.abc import Sequence


def run(parser: argparse.ArgumentParser, arguments: Sequence[str]) -> None:
    add = parser.add_argument
    add("run", metavar="RUN", help="The output_dir of a run that logged its rollouts.")
    add("--correctness_reward", help="The reward that says which rollouts are correct, if not the run's own.")
    add("--correct_threshold", type=float, help="A rollout is correct if that reward is at least this.")
    options = parser.parse_args(arguments)
    from ..analysis import diagnose

    print(diagnose(**vars(options)))
