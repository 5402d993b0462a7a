"""One entry of `methods`."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ..._utils.errors import InputError
from ...rollouts.sources import overlap
from ..base import ShapingMethod


@dataclass(frozen=True)
class MethodEntry:
    """A method with what a config or a trainer says about it. The method itself is never wrapped or changed.

    Attributes:
        sources: The sources of data that it acts on. None stands for all.
    """

    method: ShapingMethod
    sources: frozenset[str] | None = None

    @property
    def name(self) -> str:
        return type(self.method).__name__

    @property
    def needs(self) -> frozenset[str]:
        named = frozenset([self.method.needs] if isinstance(self.method.needs, str) else self.method.needs)
        return named | {"turns"} if self.overrides("turn_advantages") else named

    def overrides(self, hook: str) -> bool:
        return hook in vars(self.method) or getattr(type(self.method), hook) is not getattr(ShapingMethod, hook)

    def overlaps(self, other: "MethodEntry") -> bool:
        """Whether both act on some source."""
        return overlap(self.sources, other.sources)

    def seen_groups(self, sources: Sequence[str] | None) -> Tensor | None:
        """For each group, whether the method acts on its source. It is None if the method acts on all sources."""
        if self.sources is None:
            return None
        if sources is None:
            raise InputError(f"{self.name} has sources, but the groups do not say which source they have.")
        return torch.tensor([source in self.sources for source in sources], dtype=torch.bool)


def names_of(entries: Sequence[MethodEntry]) -> str:
    return " and ".join(entry.name for entry in entries)
