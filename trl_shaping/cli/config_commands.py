"""The commands whose flags are the keys of a config."""

import argparse
import ast
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

from .._utils.errors import InputError
from .._utils.mistakes import Mistakes, hint_for_key

_PACKAGE = Path(__file__).parent.parent
_NOT_GIVEN = object()


@dataclass(frozen=True)
class ConfigCommand:
    """Calls a job's function. The job's module lists the dataclasses of its keys in `SETTINGS`."""

    module: str
    function: str
    show: Callable[[Any], None] | None = None

    def __call__(self, parser: argparse.ArgumentParser, arguments: Sequence[str]) -> None:
        parser.usage = "%(prog)s [--config FILE] [--KEY VALUE ...]"
        parser.add_argument("--config", metavar="FILE", help="A YAML file. Each key is also a flag, and a flag wins.")
        parser.add_argument("--help-all", action="store_true", help="List every key, with its default.")
        if {"-h", "--help"} & set(arguments):
            _add_declared_settings(parser, self.module)
        options, flags = parser.parse_known_args(arguments)
        job = import_module(f"..{self.module}", __package__)
        keys = _parse_keys(parser, job.SETTINGS, ["--help"] if options.help_all else flags)
        result = getattr(job, self.function)(options.config, **keys)
        if self.show:
            self.show(result)


def end_training(trainer: Any) -> None:
    trainer.accelerator.print(f"Saved to {trainer.args.output_dir}")
    trainer.end()


def _parse_keys(command: argparse.ArgumentParser, types: Sequence[type], flags: Sequence[str]) -> dict[str, Any]:
    """The keys that the flags give, and no defaults, since those would hide the config's values."""
    from .._utils.settings import flag_parser, setting_names

    names = setting_names(types)
    parser = flag_parser(types, prog=command.prog, usage=command.usage, allow_abbrev=False)
    given, unknown = parser.parse_known_args(flags, argparse.Namespace(**dict.fromkeys(names, _NOT_GIVEN)))
    if unknown and not unknown[0].startswith("--"):
        raise InputError(f"Unexpected argument '{unknown[0]}'. A config file is given as --config FILE.")
    mistakes = Mistakes()
    for flag in (word.partition("=")[0] for word in unknown if word.startswith("--")):
        hint = hint_for_key(flag.removeprefix("--"), ["config", *names], prefix="--")
        mistakes.messages.append(f"Unknown flag '{flag}'. {hint}".strip())
    mistakes.raise_any()
    return {key: value for key, value in vars(given).items() if value is not _NOT_GIVEN}


def _add_declared_settings(parser: argparse.ArgumentParser, module: str) -> None:
    """Adds our own settings for `--help`. They are read from the source, because importing them takes seconds."""
    sources = [file.read_text("utf-8") for file in _PACKAGE.rglob("*.py")]
    nodes = [node for source in sources if " = setting(" in source for node in ast.parse(source).body]
    classes = {node.name: node for node in nodes if isinstance(node, ast.ClassDef)}
    declared: dict[str, ast.Call] = {}

    def add(name: str) -> None:
        for base in reversed(classes[name].bases):
            if ast.unparse(base) in classes:
                add(ast.unparse(base))
        for node in classes[name].body:
            if isinstance(node, ast.AnnAssign) and isinstance(node.value, ast.Call):
                declared[ast.unparse(node.target)] = node.value

    job = ast.parse(_PACKAGE.joinpath(*module.split(".")).with_suffix(".py").read_text("utf-8"))
    (listed,) = (n.value for n in job.body if isinstance(n, ast.Assign) and ast.unparse(n.targets[0]) == "SETTINGS")
    for name in (node.id for node in ast.walk(listed) if isinstance(node, ast.Name)):
        if name in classes:
            add(name)
        else:
            parser.epilog = "TRL's keys work too, such as --model_name_or_path, --output_dir and --use_peft."
    for key, call in declared.items():
        parser.add_argument(f"--{key}", metavar="", help=ast.literal_eval(call.args[1]).replace("%", "%%"))
