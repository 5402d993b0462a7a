"""The sources of mixed data that a reward or a method is limited to. None stands for all of them."""

from .._utils.errors import InputError
from .._utils.names import as_list


def source_names(sources: object) -> frozenset[str] | None:
    """From the value of an entry's key `sources`."""
    if sources is None:
        return None
    names = as_list(sources)
    if not names or not all(isinstance(name, str | int) for name in names):
        raise InputError(f"sources must name at least one source, but got {sources!r}.")
    return frozenset(map(str, names))


def overlap(one: frozenset[str] | None, other: frozenset[str] | None) -> bool:
    return one is None or other is None or not one.isdisjoint(other)
