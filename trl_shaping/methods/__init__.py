"""Shaping methods: plain objects that map whole groups to rewards or advantages, and know no trainer."""

from .base import Groups, Setup, ShapingMethod
from .ears import EARS
from .vane import VANE

__all__ = ["EARS", "VANE", "Groups", "Setup", "ShapingMethod"]
