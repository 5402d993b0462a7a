"""Standing in for an object's attributes for the length of one call."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def patched(target: object, **attributes: Any) -> Iterator[None]:
    """Sets them on the instance, and afterwards restores any that it had, such as accelerate's `forward`."""
    for name in attributes:
        if not hasattr(target, name):  # a stand-in for a member that a library has renamed would never be used
            owner = getattr(target, "__name__", type(target).__name__)
            raise AttributeError(f"{owner} has no '{name}'. This release of its library is not supported.")
    members = vars(target)
    before = {name: members[name] for name in attributes if name in members}
    members.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            members.pop(name, None)
        members.update(before)
