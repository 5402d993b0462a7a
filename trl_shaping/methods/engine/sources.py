"""Mixed data: methods that act on some sources only, and what is logged for each source."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
import wrapt
from torch import Tensor

from ..._utils.errors import InputError
from ..._utils.names import as_list
from ...rollouts.groups import Groups


class ForSources(wrapt.ObjectProxy):
    """A method, with the sources that it is limited to. The method itself stays as it is, for another trainer."""

    def __init__(self, method: Any, sources: Any) -> None:
        super().__init__(method)
        self._self_sources = source_names(sources)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return ForSources, (self.__wrapped__, self._self_sources)

    def __deepcopy__(self, memo: Any) -> "ForSources":
        return ForSources(copy.deepcopy(self.__wrapped__, memo), self._self_sources)


def source_names(sources: Any) -> frozenset[str]:
    names = as_list(sources)
    if not names or not all(isinstance(name, str | int) for name in names):
        raise InputError(f"sources must name at least one source, but got {sources!r}.")
    return frozenset(map(str, names))


def sources_of(method: object) -> frozenset[str] | None:
    """None stands for all."""
    return method._self_sources if type(method) is ForSources else None


def overlap(one: frozenset[str] | None, other: frozenset[str] | None) -> bool:
    return one is None or other is None or not one.isdisjoint(other)


def in_sources(method: object, sources: Sequence[str] | None) -> Tensor | None:
    """[groups]: true for those that the method sees. None if it sees all."""
    if (wanted := sources_of(method)) is None:
        return None
    if sources is None:
        raise InputError(f"{method.__class__.__name__} has sources, but the groups do not say which source they have.")
    return torch.tensor([source in wanted for source in sources], dtype=torch.bool)


def log_sources(groups: Groups, rewards: Tensor) -> None:
    """`rewards` is the weighted sum, as TRL logs it."""
    measures = {"reward": rewards, "accuracy": groups.correct, "length": groups.lengths}
    for source in dict.fromkeys(groups.sources or ()):
        chosen = torch.tensor([source == other for other in groups.sources or ()])
        for name, values in measures.items():
            if values is not None:
                groups.log(f"sources/{source}/{name}", values[chosen])
