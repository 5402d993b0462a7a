"""The flags with which `diagnose`, `replay` and `report` read a log."""

import argparse
from collections.abc import Sequence

from .._utils.yaml_text import inline_list, inline_mapping

ANY_LOG = "The output_dir of one of our runs or of stock TRL's, verl's or ms-swift's log, or a file of rollouts."


def parse_with_log_flags(parser: argparse.ArgumentParser, arguments: Sequence[str]) -> argparse.Namespace:
    add = parser.add_argument
    add("--columns", metavar="MAPPING", help="A file's column names, such as '{completion: code, reward: score}'.")
    add("--decimal", help="For a file: ',' if its numbers have a decimal comma.")
    add("--answer_extractor", default="auto", help="For a file: auto, choices, math, actions or a dotted path.")
    add("--correctness_reward", help="The reward that says which rollouts are correct, or a list such as '[a, b]'.")
    add("--correct_threshold", type=float, help="A rollout is correct if that reward is at least this.")
    options = parser.parse_args(arguments)
    options.columns = inline_mapping("--columns", options.columns)
    options.correctness_reward = inline_list(options.correctness_reward)
    return options
