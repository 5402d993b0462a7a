"""Sampling, grading and summing up a checkpoint's answers."""

from .metrics import load_metric

__all__ = ["load_metric"]
