"""`trl-shaping replay`."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from .._utils.errors import InputError
from .._utils.files import require_writable
from .._utils.yaml_text import load_yaml
from .log_flags import ANY_LOG, parse_with_log_flags

_LEGEND = """
sign_flips: of the rollouts with a GRPO advantage, those whose sign changes.
inverted_groups: of the groups whose rewards differ, those in which a lower reward gets a higher advantage.
max_change: from the advantages that were trained on."""


def run(parser: argparse.ArgumentParser, arguments: Sequence[str]) -> None:
    add = parser.add_argument
    add("source", help=ANY_LOG)
    methods = "Each is a method as in `train`, own for the run's, or a list such as '[vane, ears]'. By default several."
    add("--method", nargs="+", action="extend", default=[], help=methods)
    add("--embedding_model", help="Embed the completions with this sentence-transformers model.")
    add("--output", type=Path, help="A .parquet file for every rollout's advantages.")
    options = parse_with_log_flags(parser, arguments)
    from ..analysis import replay

    if options.output:
        overwrites_log = options.output.resolve() == Path(options.source).resolve()
        if options.output.suffix != ".parquet" or overwrites_log:
            raise InputError(f"--output must be a .parquet file other than the source, but got '{options.output}'.")
        require_writable(options.output.parent)
    result = replay(
        options.source,
        {text: load_yaml(text, f"'{text}'") for text in options.method} or None,
        embedding_model=options.embedding_model,
        columns=options.columns,
        answer_extractor=options.answer_extractor,
        correctness_reward=options.correctness_reward,
        correct_threshold=options.correct_threshold,
        decimal=options.decimal,
    )
    print("{rollouts:,} rollouts in {groups:,} groups".format(**result.summary.attrs), result, _LEGEND, sep="\n")
    if options.output:
        result.save(options.output)
        print(f"Saved to {options.output}")
