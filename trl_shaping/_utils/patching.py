"""Replacing an object's attributes for the length of one call."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def patched(target: object, **attributes: object) -> Iterator[None]:
    """Sets the attributes on the instance.

    Afterwards it restores any that the instance had, such as accelerate's `forward`.
    """
    for name in attributes:
        # If a library has renamed the member, the patch would silently never be used.
        if not hasattr(target, name):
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
