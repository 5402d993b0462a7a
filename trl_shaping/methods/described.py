"""Methods as plain data, for a run's record, and back, for replay."""

from collections.abc import Mapping, Sequence
from dataclasses import fields, is_dataclass
from typing import Any

from .base import ShapingMethod
from .baselines import ClipCov, EntAdv, KLCov
from .ears import EARS
from .vane import VANE

BY_NAME: dict[str, type[ShapingMethod]] = {
    "ears": EARS,
    "vane": VANE,
    "ent_adv": EntAdv,
    "clip_cov": ClipCov,
    "kl_cov": KLCov,
}


def describe(method: ShapingMethod) -> dict[str, Any]:
    """Its name and settings. A setting that is an object, such as an embedder, is given by its type's name."""
    kind = type(method)
    name = next((name for name, known in BY_NAME.items() if known is kind), f"{kind.__module__}.{kind.__qualname__}")
    settings: dict[str, Any] = (
        {field.name: getattr(method, field.name) for field in fields(method)} if is_dataclass(method) else {}
    )
    plain = {
        key: v if isinstance(v, str | int | float | None) else f"<{type(v).__name__}>" for key, v in settings.items()
    }
    return plain | {"name": name}


def rebuild(descriptions: Sequence[Mapping[str, Any]]) -> list[ShapingMethod] | None:
    """None if one is not ours, since a stored file must not choose code to import."""
    if not all(description["name"] in BY_NAME for description in descriptions):
        return None
    of_the_run = ("name", "embedding_device", "embedding_dtype")
    return [BY_NAME[own["name"]](**{k: v for k, v in own.items() if k not in of_the_run}) for own in descriptions]
