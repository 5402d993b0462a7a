"""Programs and configs that follow the manual of the last release keep working. interface.json has what it shows."""

import json

import pytest

from . import interface

RELEASED = json.loads(interface.PINNED.read_text())


def broken_calls(old, new):
    """Why a call that fitted the old parameters might not fit the new ones, or mean something else."""
    positional = [[p for p in signature if p.startswith("POSITIONAL")] for signature in (old, new)]
    is_moved = positional[1][: len(positional[0])] != positional[0]
    required = [p for p in new if p not in old and "=" not in p and not p.startswith("VAR")]
    return [p for p in old if p not in new] + required + ["the order"] * is_moved


def test_every_public_name_takes_the_calls_that_it_took():
    today, names = interface.public_names(), RELEASED["names"]
    assert sorted(names.keys() - today.keys()) == []
    broken = {name: broken_calls(old, today[name] or []) for name, old in names.items() if old}
    assert {name: reasons for name, reasons in broken.items() if reasons} == {}


@pytest.mark.parametrize(
    ("new", "is_broken"),
    [
        (lambda a, b=1, c=2, *, d=3: None, False),
        (lambda a, c=2, b=1: None, True),
        (lambda a, b=2: None, True),
        (lambda a, *, b=1: None, True),
        (lambda a, b=1, *, c: None, True),
    ],
)
def test_the_check_of_calls_finds_a_break(new, is_broken):
    assert bool(broken_calls(*map(interface.parameters, (lambda a, b=1: None, new)))) == is_broken


@pytest.mark.parametrize("command", RELEASED["commands"])
def test_a_command_keeps_its_flags_keys_and_defaults(command):
    today, flags = interface.flags(command), RELEASED["commands"][command]
    assert {flag: today.get(flag) for flag in flags} == flags


def test_the_names_inside_a_config_are_still_known():
    today, words = interface.words(), RELEASED["words"]
    assert [word for kind in words for word in words[kind] if word not in today[kind]] == []
