"""Mixed data: methods that act on some sources only, and what is logged and warned of for each source."""

import copy
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

import torch
import wrapt
from torch import Tensor

from .._utils.errors import InputError
from .._utils.names import as_list
from .groups import Groups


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


class SourceWatch:
    """Warns if a method needs correctness, and no rollout of a source that it acts on has been judged so far."""

    def __init__(self, needs: Sequence[tuple[Any, frozenset[str]]], warn: Callable[[str], None]) -> None:
        self._methods = [method for method, signals in needs if "correct" in signals]
        self._warn = warn
        self._settled: set[str] = set()

    def __call__(self, groups: Groups) -> None:
        if groups.sources is None or groups.correct is None:
            return
        is_judged = ~groups.correct.isnan().all(1)
        self._settled.update(compress(groups.sources, is_judged.tolist()))
        for source in sorted(set(groups.sources) - self._settled):
            self._settled.add(source)
            acting = [method for method in self._methods if overlap(sources_of(method), frozenset([source]))]
            if names := " and ".join(method.__class__.__name__ for method in acting):
                self._warn(
                    f"No correctness reward judges the source {source!r}, so {names} cannot tell right from wrong "
                    "there. Add its reward to correctness_reward, or give the method the sources that it is for."
                )
