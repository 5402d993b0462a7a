"""Writes docs/reference/names.md, which lists the methods and the rewards for a reader of the repository."""

import inspect
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from trl_shaping._utils.names import named_parameters
from trl_shaping.methods.registry import BY_NAME
from trl_shaping.rewards.from_config import built_in_rewards
from trl_shaping.rewards.inputs import TRAINER_ARGUMENTS

_INTRODUCTION = """# Methods and rewards by name

A config can name any of these. To give arguments, write a mapping such as `{name: ears, alpha: 1}`.
An argument with no default is required. `JudgeReward` also takes the settings of
[an endpoint](../process-reward.md#sources), and `VANEReward` those of `vane`.

`scripts/list_names.py` writes this page from the source, where each docstring explains the arguments.
"""


def page() -> str:
    rewards = {name: value for name, value in built_in_rewards().items() if value.__module__.startswith("trl_shaping")}
    return "\n".join([_INTRODUCTION, _table("Methods", BY_NAME), _table("Rewards", rewards)])


def _table(heading: str, named: Mapping[str, Callable[..., Any]]) -> str:
    lines = [f"## {heading}", "", "| Name | What it does | Arguments and their defaults |", "|---|---|---|"]
    for name, target in sorted(named.items(), key=lambda item: item[0].lower()):
        summary = str(inspect.getdoc(target)).splitlines()[0]
        parameters = [value for key, value in named_parameters(target).items() if key not in TRAINER_ARGUMENTS]
        lines.append(f"| `{name}` | {summary} | {', '.join(map(_argument, parameters)) or 'None'} |")
    return "\n".join(lines) + "\n"


def _argument(parameter: inspect.Parameter) -> str:
    if parameter.default is parameter.empty:
        return f"`{parameter.name}`"
    default = getattr(parameter.default, "__name__", None) or repr(parameter.default)
    return f"`{parameter.name}`" + (" (our text)" if len(default) > 40 else f" (`{default}`)")


if __name__ == "__main__":
    (Path(__file__).parent.parent / "docs/reference/names.md").write_text(page(), encoding="utf-8")
