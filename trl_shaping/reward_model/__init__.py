"""EARS's process reward model: traces, similarity targets, the model and its trainer."""

from .targets import similarity_targets

__all__ = ["similarity_targets"]
