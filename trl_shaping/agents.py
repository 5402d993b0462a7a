"""From a config's keys for an agent to the arguments that TRL's trainer takes."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from ._utils.errors import InputError
from ._utils.mistakes import Mistakes
from ._utils.names import as_list, check_arguments, resolve, split_entry
from ._utils.settings import setting
from ._utils.yaml_text import inline_list, inline_yaml

Factory = Callable[[], object]


@dataclass
class ToolArguments:
    tools: list[str] | None = setting(None, "Dotted paths of the functions that the policy may call.")
    environment_factory: str | None = setting(
        None, "An environment's dotted path, alone or as a mapping with name and arguments. Or several, by their names."
    )

    @staticmethod
    def check_values(values: Mapping[str, object], mistakes: Mistakes) -> None:
        with mistakes.noted():
            _tools(values.get("tools"))
        with mistakes.noted():
            _environments(values.get("environment_factory"))

    def trainer_arguments(self) -> dict[str, Any]:
        """The arguments that are set. There are none for a policy that is no agent."""
        arguments = {"tools": _tools(self.tools), "environment_factory": _environments(self.environment_factory)}
        return {name: value for name, value in arguments.items() if value}


def function_at(kind: str, name: object) -> Callable[..., Any]:
    """The function or class at a dotted path. An object comes back as it is."""
    if isinstance(name, str) and "." not in name.strip("."):
        raise InputError(f"The {kind} '{name}' must be a dotted path, such as 'my_agent.{name}'.")
    function: Callable[..., Any] = resolve(kind, name, {})
    if not callable(function):
        raise InputError(f"The {kind} {name!r:.100} is no function or class.")
    return function


def _tools(entries: object) -> list[Callable[..., Any]]:
    tools = []
    for entry in as_list(entries or ()):
        for name in as_list(inline_list(entry)):
            tools.append(function_at("tool", name))
    return tools


def _environments(entry: object) -> Factory | dict[str, Factory] | None:
    entry = inline_yaml(entry)
    # A mapping with no `name` lists several environments, and each row's `environment` column chooses one.
    if isinstance(entry, Mapping) and "name" not in entry:
        return {str(label): _factory(part) for label, part in entry.items()}
    return None if entry is None else _factory(entry)


def _factory(entry: object) -> Factory:
    name, arguments = split_entry("environment_factory", entry)
    factory = function_at("environment_factory", name)
    check_arguments(str(name), factory, arguments)
    return partial(factory, **arguments) if arguments else factory
