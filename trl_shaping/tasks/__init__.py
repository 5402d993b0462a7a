"""Data sets as rows of `prompt` and `answer`."""

from typing import TYPE_CHECKING

from .._utils.lazy import lazy_attributes

__all__ = ["load_task"]

if TYPE_CHECKING:
    from .loading import load_task
else:
    # Lazy, because `diagnose` uses a few of this package's modules and must not import `datasets`.
    __getattr__ = lazy_attributes(__name__, {"load_task": ".loading"})
