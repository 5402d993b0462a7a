"""The methods' names, and the one grammar in which configs, flags, trainers and replay give a method."""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import fields, is_dataclass
from typing import Any

from .._utils.errors import InputError
from .._utils.names import call_with, resolve, split_entry, takes_key
from .._utils.secrets import without_secrets
from ..rollouts.sources import source_names
from .base import ShapingMethod
from .baselines import ClipCov, EntAdv, KLCov
from .count_bonus import CountBonus
from .distill import Distill
from .ears import EARS
from .engine.entries import MethodEntry
from .explore import Explore
from .gigpo import GiGPO
from .grpo import DAPO, GRPO, EntropyReg
from .length_penalty import LengthPenalty
from .live_tokens import LiveTokens
from .majority_vote import MajorityVote
from .maxrl import MaxRL
from .ngrpo import NGRPO
from .pass_at_k import PassAtK
from .pods import PODS
from .repeat_penalty import RepeatPenalty
from .unlikeliness import Unlikeliness
from .vane import VANE
from .weighted_reinforce import WeightedReinforce
from .zvp import ZVP

# A user may give a method in any of these forms.
MethodChoice = str | Mapping[str, Any] | ShapingMethod | type[ShapingMethod] | MethodEntry

BY_NAME: dict[str, type[ShapingMethod]] = {
    "grpo": GRPO,
    "dapo": DAPO,
    "entropy_reg": EntropyReg,
    "ears": EARS,
    "vane": VANE,
    "explore": Explore,
    "ent_adv": EntAdv,
    "clip_cov": ClipCov,
    "kl_cov": KLCov,
    "maxrl": MaxRL,
    "pass_at_k": PassAtK,
    "weighted_reinforce": WeightedReinforce,
    "ngrpo": NGRPO,
    "unlikeliness": Unlikeliness,
    "repeat_penalty": RepeatPenalty,
    "count_bonus": CountBonus,
    "length_penalty": LengthPenalty,
    "zvp": ZVP,
    "pods": PODS,
    "majority_vote": MajorityVote,
    "live_tokens": LiveTokens,
    "gigpo": GiGPO,
    "distill": Distill,
}


def build_method(entry: MethodChoice) -> ShapingMethod | MethodEntry:
    """A method from its name, or from a mapping of its `name` and its settings.

    A name is a built-in one, or the dotted path of a `ShapingMethod`, of its class or of a function that makes it.
    A method that is already built comes back as it is. A mapping may limit the method to some `sources`. The result
    is then a pair of `method` and `sources`, which serves wherever a method does.

    Args:
        entry: The name, the mapping or the method.

    Examples:
        >>> build_method({"name": "ears", "alpha": 1}) == EARS(alpha=1)
        True
    """
    built = method_entry(entry)
    return built if built.sources else built.method


def method_entry(choice: MethodChoice, config: object = None) -> MethodEntry:
    """Builds the method. The config's keys, such as `ears_alpha`, fill in any settings that the choice lacks."""
    if isinstance(choice, MethodEntry):
        return choice
    name, settings = split_entry("method", choice)
    target = resolve("method", name, BY_NAME)
    sources = None if takes_key(target, "sources") else source_names(settings.pop("sources", None))
    label = _name_of(target) if target in BY_NAME.values() else getattr(name, "__name__", name)
    for key, value in config_settings(target, config).items():
        if settings.setdefault(key, value) != value:
            raise InputError(f"{label} has {key}={settings[key]!r}, but {label}_{key} is {value!r}. Keep one of them.")
    if inspect.isclass(target) or inspect.isfunction(target):
        target = call_with(label, target, settings)
    elif settings:
        raise InputError(f"The method '{label}' is already built, so it takes no settings.")
    if not isinstance(target, ShapingMethod):
        raise InputError(f"The method '{label}' is not a ShapingMethod.")
    return MethodEntry(target, sources)


def config_settings(kind: object, config: object) -> dict[str, Any]:
    """The settings of EARS or VANE that the config's `ears_*` or `vane_*` keys change from their defaults."""
    if kind is not EARS and kind is not VANE:
        return {}
    changed = {}
    for declared in fields(kind):
        value = getattr(config, f"{_name_of(kind)}_{declared.name}", declared.default)
        if value != declared.default:
            changed[declared.name] = value
    return changed


def describe(method: ShapingMethod, sources: frozenset[str] | None = None) -> dict[str, Any]:
    """The name and settings to store. A setting that is an object, such as an embedder, is given by its type's name."""
    settings: dict[str, Any] = {}
    if is_dataclass(method):
        for declared in fields(method):
            value = getattr(method, declared.name)
            is_plain = isinstance(value, str | int | float | None)
            settings[declared.name] = value if is_plain else f"<{type(value).__name__}>"
    description: dict[str, Any] = without_secrets(settings)
    if sources:
        description["sources"] = sorted(sources)
    description["name"] = _name_of(method.__class__)
    return description


def rebuild(descriptions: Sequence[Mapping[str, Any]]) -> list[MethodEntry] | None:
    """The methods that `describe` stored. None if one is not built in, since a file must not choose code to import."""
    if not all(description["name"] in BY_NAME for description in descriptions):
        return None
    # The run's devices may not exist on the machine that reads its log.
    of_the_machine = ("embedding_device", "embedding_dtype")
    entries = []
    for description in descriptions:
        settings = {key: value for key, value in description.items() if key not in of_the_machine}
        entries.append(method_entry(settings))
    return entries


def _name_of(kind: type) -> str:
    return next((name for name, known in BY_NAME.items() if known is kind), f"{kind.__module__}.{kind.__qualname__}")
