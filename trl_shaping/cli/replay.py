"""`trl-shaping replay`."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from .._utils.errors import InputError
from .._utils.files import require_writable
from .._utils.yaml_text import inline_mapping, load_yaml

_LEGEND = """
sign_flips: of the rollouts with a GRPO advantage, those whose sign changes.
inverted_groups: of the groups whose rewards differ, those in which a lower reward gets a higher advantage.
max_change: from the advantages that were trained on."""


def run(parser: argparse.ArgumentParser, arguments: Sequence[str]) -> None:
    add = parser.add_argument
    add("source", help="A run's folder, TRL's, verl's or ms-swift's log, or a file of completions and rewards.")
    methods = "Each is a method as in `train`, own for the run's, or a list such as '[vane, ears]'. By default several."
    add("--method", "--methods", nargs="+", action="extend", default=[], help=methods)
    add("--embedding_model", help="Embed the completions with this sentence-transformers model.")
    add("--columns", metavar="MAPPING", help="A file's own column names, such as '{completion: code, reward: score}'.")
    add("--decimal", help="For a file: ',' if its numbers have a decimal comma.")
    add("--answer_extractor", default="auto", help="For a file: auto, choices, math, actions or a dotted path.")
    add("--correctness_reward", help="The reward that says which rollouts are correct, if not the run's own.")
    add("--correct_threshold", type=float, help="A rollout is correct if that reward is at least this.")
    add("--output", type=Path, help="A .parquet file for every rollout's advantages.")
    options = parser.parse_args(arguments)
    from ..analysis import replay

    if options.output and (
        options.output.suffix != ".parquet" or options.output.resolve() == Path(options.source).resolve()
    ):
        raise InputError(f"--output must be a .parquet file other than the source, but got '{options.output}'.")
    if options.output:
        require_writable(options.output.parent)
    result = replay(
        options.source,
        {text: load_yaml(text, f"'{text}'") for text in options.method} or None,
        embedding_model=options.embedding_model,
        columns=inline_mapping("--columns", options.columns),
        answer_extractor=options.answer_extractor,
        correctness_reward=options.correctness_reward,
        correct_threshold=options.correct_threshold,
        decimal=options.decimal,
    )
    print("{rollouts:,} rollouts in {groups:,} groups".format(**result.summary.attrs), result, _LEGEND, sep="\n")
    if options.output:
        result.save(options.output)
        print(f"Saved to {options.output}")
