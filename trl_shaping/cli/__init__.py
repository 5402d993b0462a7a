"""The `trl-shaping` command: it parses, calls and prints. Torch is imported only to run a job, so help is quick."""

import argparse
import io
import os
import sys
from collections.abc import Callable, Sequence

from .. import __version__
from .._utils.errors import require_known
from .._utils.exits import without_traceback
from . import check, compare, data, diagnose, evaluate, quickstart, recipes, replay, report, sweep
from .config_commands import ConfigCommand, end_training

__all__ = ["main"]

# A command has a summary and a function. The function gets its parser and the arguments after its name.
COMMANDS: dict[str, tuple[str, Callable[[argparse.ArgumentParser, Sequence[str]], None]]] = {
    "train": (
        "Train with GRPO, EARS, VANE or your own method.",
        ConfigCommand("experiments.training", "train", end_training),
    ),
    "train-async": (
        "The same with TRL's async trainer, which samples from a vLLM server while it trains.",
        ConfigCommand("experiments.async_training", "train_async", end_training),
    ),
    "preview": (
        "Before a run: sample from its starting policy, and see what its rewards would pay.",
        ConfigCommand("experiments.previewing", "preview", print),
    ),
    "sft": ("Fine-tune on a task's traces and answers.", ConfigCommand("experiments.finetuning", "sft", end_training)),
    "data": ("Show a task's counts and a few of its prompts.", data.run),
    "eval": (
        "Evaluate a model or an adapter on tasks, or score existing completions.",
        ConfigCommand("evaluation.evaluating", "evaluate", evaluate.show),
    ),
    "traces": (
        "Collect weak traces and teachers' traces, and write the reward model's targets.",
        ConfigCommand("reward_model.traces.collecting", "collect_traces"),
    ),
    "reward-model": (
        "Train the process reward model on the targets from `traces`.",
        ConfigCommand("experiments.reward_modelling", "train_reward_model", end_training),
    ),
    "replay": ("Recompute logged rollouts' advantages under other methods, with no policy.", replay.run),
    "report": ("Write one HTML page of curves, tables and groups from runs' rollout logs.", report.run),
    "diagnose": ("Say why a run is not learning, and what to change.", diagnose.run),
    "scorecard": (
        "Compare methods, your own too, with GRPO on six small tasks, on a CPU.",
        ConfigCommand("experiments.suite.scoring", "scorecard", print),
    ),
    "sweep": ("Train and evaluate a grid of settings and seeds. A second call carries on.", sweep.run),
    "compare": ("Print a sweep's table, or compare evaluations, with paired intervals.", compare.run),
    "warm-start": (
        "Make a tiny model that has learned a generated task from careless traces.",
        ConfigCommand("experiments.warm_starting", "warm_start", lambda folder: print(f"Saved to {folder}")),
    ),
    "check": (
        "Test the advantages and the update on this machine's devices, with a tiny model.",
        ConfigCommand("experiments.self_check.checking", "check", check.show),
    ),
    "recipes": ("List the configs that come with the package, or copy them to a folder.", recipes.run),
    "quickstart": ("Train a tiny model with GRPO, EARS and VANE on a CPU, with no download.", quickstart.run),
}


def main(argv: Sequence[str] | None = None) -> None:
    """Run a `trl-shaping` command in this process. A mistake prints one message and raises `SystemExit`.

    Args:
        argv: The words after `trl-shaping`. By default they are those of `sys.argv`.
    """
    # Commands print users' text, which the output's encoding may not hold. A notebook's stream has no such setting.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with without_traceback():
            try:
                _run(list(sys.argv[1:] if argv is None else argv))
            finally:
                sys.stdout.flush()
    except BrokenPipeError:
        # The reader has gone, as with `| head`, and Python would fail again when it flushes on exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        # This is the exit code of a process that SIGPIPE ends.
        raise SystemExit(141) from None


def _run(arguments: list[str]) -> None:
    if not arguments or arguments[0].startswith("-"):
        parser = argparse.ArgumentParser("trl-shaping", description="Reward and advantage shaping for TRL's GRPO.")
        parser.add_argument("--version", action="version", version=__version__)
        commands = parser.add_subparsers(metavar="COMMAND", required=True)
        for name, (summary, _) in COMMANDS.items():
            commands.add_parser(name, help=summary)
        parser.parse_args(arguments or ["--help"])
    name, *rest = arguments
    require_known("command", name, COMMANDS)
    summary, run = COMMANDS[name]
    parser = argparse.ArgumentParser(f"trl-shaping {name}", description=summary, allow_abbrev=False)
    try:
        run(parser, rest)
    except SystemExit as stop:
        # Help returns and does not exit, so that a caller in Python goes on.
        asked_for_help = "-h" in rest or "--help" in rest
        if stop.code or not asked_for_help:
            raise
