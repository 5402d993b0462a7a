"""Writes docs/reference/names.md, which describes the methods, rewards and configs for a reader of the repository."""

import inspect
from collections.abc import Callable, Mapping
from pathlib import Path

import griffe

import trl_shaping
from trl_shaping._utils.names import named_parameters
from trl_shaping.methods.registry import BY_NAME
from trl_shaping.rewards.from_config import built_in_rewards
from trl_shaping.rewards.inputs import TRAINER_ARGUMENTS

_INTRODUCTION = """# Methods, rewards and configs

A config can name any of these methods and rewards. To give arguments, write a mapping such as `{name: ears, alpha: 1}`.
In the formulas, A is the advantage, r is the reward and G is the size of the group.

`scripts/list_names.py` writes this page from the docstrings.
"""
_CONFIGS = ("ShapedGRPOConfig", "EARSConfig", "VANEConfig", "ProcessRewardConfig")
_LONGEST_DEFAULT = 40


def page() -> str:
    rewards = {}
    for name, reward in sorted(built_in_rewards().items(), key=lambda item: item[0].lower()):
        # The rest are TRL's rewards, and instances of a class that is listed.
        is_definition = inspect.isroutine(reward) or inspect.isclass(reward)
        if is_definition and reward.__module__.startswith("trl_shaping"):
            rewards[name] = reward
    configs = {name: getattr(trl_shaping, name) for name in _CONFIGS}
    methods = dict(sorted(BY_NAME.items()))
    sections = [_section("Methods", methods), _section("Rewards", rewards), _section("Configs", configs)]
    return "\n".join([_INTRODUCTION, *sections])


def _section(heading: str, targets: Mapping[str, Callable[..., object]]) -> str:
    blocks = [f"## {heading}"]
    for name, target in targets.items():
        blocks.append(f"### `{name}`")
        docstring = griffe.Docstring(inspect.getdoc(target) or "")
        for part in docstring.parse("google", warnings=False):
            if isinstance(part, griffe.DocstringSectionText):
                blocks.append(part.value)
            elif isinstance(part, griffe.DocstringSectionParameters):
                blocks += _argument_table(target, part.value)
    return "\n\n".join(blocks) + "\n"


def _argument_table(target: Callable[..., object], arguments: list[griffe.DocstringParameter]) -> list[str]:
    """The table as a block, or no block if the trainer gives all the arguments."""
    parameters = named_parameters(target)
    rows = []
    for argument in arguments:
        if argument.name in (*TRAINER_ARGUMENTS, "answer", "**kwargs"):
            continue
        meaning = argument.description.replace("\n", " ").replace("|", r"\|")
        rows.append(f"| `{argument.name}` | {_default(parameters.get(argument.name))} | {meaning} |")
    if not rows:
        return []
    return ["\n".join(["| Argument | Default | Meaning |", "|---|---|---|", *rows])]


def _default(parameter: inspect.Parameter | None) -> str:
    if parameter is None:
        return ""
    if parameter.default is parameter.empty:
        return "Required"
    text = getattr(parameter.default, "__name__", None) or repr(parameter.default)
    return "Our text" if len(text) > _LONGEST_DEFAULT else f"`{text}`"


if __name__ == "__main__":
    (Path(__file__).parent.parent / "docs/reference/names.md").write_text(page(), encoding="utf-8")
