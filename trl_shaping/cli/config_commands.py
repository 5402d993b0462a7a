"""The commands whose flags are the keys of a config."""

import argparse
import ast
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .._utils.errors import InputError
from .._utils.mistakes import Mistakes, hint_for_key

if TYPE_CHECKING:
    from transformers import Trainer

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


def end_training(trainer: "Trainer") -> None:
    trainer.accelerator.print(f"Saved to {trainer.args.output_dir}")
    trainer.end()


def _parse_keys(command: argparse.ArgumentParser, types: Sequence[type], flags: Sequence[str]) -> dict[str, Any]:
    """The keys that the flags give, and no defaults, since those would hide the config's values."""
    from .._utils.settings import flag_parser, setting_names

    names = setting_names(types)
    parser = flag_parser(types, prog=command.prog, usage=command.usage, allow_abbrev=False)
    # argparse fills in a default only where the namespace has no value yet.
    given, unknown = parser.parse_known_args(flags, argparse.Namespace(**dict.fromkeys(names, _NOT_GIVEN)))
    if unknown and not unknown[0].startswith("--"):
        raise InputError(f"Unexpected argument '{unknown[0]}'. A config file is given as --config FILE.")
    mistakes = Mistakes()
    for word in unknown:
        if word.startswith("--"):
            flag = word.partition("=")[0]
            hint = hint_for_key(flag.removeprefix("--"), ["config", *names], prefix="--")
            mistakes.messages.append(f"Unknown flag '{flag}'. {hint}".strip())
    mistakes.raise_any()
    return {key: value for key, value in vars(given).items() if value is not _NOT_GIVEN}


def _add_declared_settings(parser: argparse.ArgumentParser, module: str) -> None:
    """Adds our own settings for `--help`. They are read from the code, because importing them takes seconds."""
    classes = _settings_classes()
    declared: dict[str, ast.Call] = {}
    for name in _names_in_settings(module):
        if name in classes:
            declared |= _fields(name, classes)
        else:
            parser.epilog = "TRL's keys work too, such as --model_name_or_path, --output_dir and --use_peft."
    for key, call in declared.items():
        # The call is `setting(default, help)`, and argparse reads a per cent sign as a format.
        text = ast.literal_eval(call.args[1])
        parser.add_argument(f"--{key}", metavar="", help=text.replace("%", "%%"))


def _settings_classes() -> dict[str, ast.ClassDef]:
    """The classes of the modules that declare a setting, by name."""
    classes = {}
    for file in _PACKAGE.rglob("*.py"):
        code = file.read_text("utf-8")
        if " = setting(" not in code:
            continue
        for node in ast.parse(code).body:
            if isinstance(node, ast.ClassDef):
                classes[node.name] = node
    return classes


def _names_in_settings(module: str) -> list[str]:
    """The names of the classes that a job's module lists in `SETTINGS`."""
    file = _PACKAGE.joinpath(*module.split(".")).with_suffix(".py")
    for node in ast.parse(file.read_text("utf-8")).body:
        if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "SETTINGS":
            return [name.id for name in ast.walk(node.value) if isinstance(name, ast.Name)]
    raise LookupError(f"'{file}' has no SETTINGS.")


def _fields(name: str, classes: dict[str, ast.ClassDef]) -> dict[str, ast.Call]:
    """The call that declares each field of a dataclass. Inherited fields come first, as in the dataclass itself."""
    fields: dict[str, ast.Call] = {}
    for base in reversed(classes[name].bases):
        if ast.unparse(base) in classes:
            fields |= _fields(ast.unparse(base), classes)
    for node in classes[name].body:
        if isinstance(node, ast.AnnAssign) and isinstance(node.value, ast.Call):
            fields[ast.unparse(node.target)] = node.value
    return fields
