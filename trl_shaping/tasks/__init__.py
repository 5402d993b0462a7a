"""Data sets as rows of `prompt` and `answer`."""

from .loading import load_task

__all__ = ["load_task"]
