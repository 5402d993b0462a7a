"""`trl-shaping quickstart`."""

import argparse
from collections.abc import Sequence
from pathlib import Path


def run(parser: argparse.ArgumentParser, arguments: Sequence[str]) -> None:
    add = parser.add_argument
    add("--output_dir", type=Path, default=Path("runs/quickstart"), help="By default %(default)s.")
    add("--seed", type=int, default=0, help="The seed of the model, the training and the sampling.")
    options = parser.parse_args(arguments)
    from ..experiments import quickstart

    folder = options.output_dir
    scores = quickstart(folder, options.seed)
    print("\nSampled exact match on the test prompts\nmethod  before   after")
    for method, row in scores.iterrows():
        print(f"{method:<6}{row.before:>8.1%}{row.after:>8.1%}")
    print(f"\nThe configs, the models, summary.json and quickstart.png are in {folder}")
    print(f"Open {folder / 'report.html'} in a browser")
