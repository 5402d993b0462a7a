"""Reward and advantage shaping for TRL's GRPO."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

__all__ = ["EARSConfig", "EARSTrainer", "ShapedGRPOConfig", "ShapedGRPOTrainer", "VANEConfig", "VANETrainer"]

if TYPE_CHECKING:
    from .trainers import EARSConfig, EARSTrainer, ShapedGRPOConfig, ShapedGRPOTrainer, VANEConfig, VANETrainer
else:

    def __getattr__(name: str) -> Any:
        # Lazy, because `--help` and the maths worker must start without importing torch.
        if name in __all__:
            return getattr(import_module(".trainers", __name__), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted([*globals(), *__all__])
