"""`trl-shaping replay`."""

import argparse
import inspect
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from .._names import InputError, call_with, resolve, split_entry
from ..analysis import replay
from ..analysis.replaying import OWN
from ..methods.described import BY_NAME
from .yaml_text import inline_mapping, load_yaml

_LEGEND = """
sign_flips: of the rollouts with a GRPO advantage, those whose sign changes.
inverted_groups: of the groups whose rewards differ, those in which a lower reward gets a higher advantage.
max_change: from the advantages that were trained on."""


def run(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser("trl-shaping replay", allow_abbrev=False)
    parser.add_argument("source")
    parser.add_argument("--method", "--methods", nargs="+", action="extend", default=[])
    parser.add_argument("--embedding_model")
    parser.add_argument("--columns")
    parser.add_argument("--answer_extractor", default="auto")
    parser.add_argument("--output", type=Path)
    options = parser.parse_args(arguments)
    if options.output and (
        options.output.suffix != ".parquet" or options.output.resolve() == Path(options.source).resolve()
    ):
        raise InputError(f"--output must be a .parquet file other than the source, but got '{options.output}'.")
    result = replay(
        options.source,
        {text: _methods(load_yaml(text, f"'{text}'")) for text in options.method} or None,
        embedding_model=options.embedding_model,
        columns=inline_mapping("--columns", options.columns),
        answer_extractor=options.answer_extractor,
    )
    groups = result.rollouts.groupby(["step", "group"]).ngroups
    print(f"{len(result.rollouts):,} rollouts in {groups:,} groups\n{result}\n{_LEGEND}")
    if options.output:
        options.output.parent.mkdir(parents=True, exist_ok=True)
        result.rollouts.to_parquet(options.output)
        print(f"Saved to {options.output}")


def _methods(entry: Any) -> Any:
    if entry == OWN:
        return OWN
    methods = []
    for name, settings in (split_entry("method", part) for part in (entry if isinstance(entry, list) else [entry])):
        target = resolve("method", name, {"grpo": None, **BY_NAME})
        settings = {key.removeprefix(f"{name}_"): value for key, value in settings.items()}  # as in a config
        if inspect.isclass(target) or inspect.isfunction(target):
            methods.append(call_with(name, target, settings))
        elif settings:
            raise InputError(f"The method '{name}' takes no settings.")
        elif target is not None:
            methods.append(target)
    return methods
