"""Reward and advantage shaping for TRL's GRPO."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

__all__ = [
    "EARSConfig",
    "EARSTrainer",
    "ProcessRewardConfig",
    "ProcessRewardTrainer",
    "ShapedGRPOConfig",
    "ShapedGRPOTrainer",
    "VANEConfig",
    "VANETrainer",
]
_OUTSIDE_TRAINERS = {"ProcessRewardConfig": ".reward_model.config", "ProcessRewardTrainer": ".reward_model.trainer"}

if TYPE_CHECKING:
    from .reward_model.config import ProcessRewardConfig
    from .reward_model.trainer import ProcessRewardTrainer
    from .trainers import EARSConfig, EARSTrainer, ShapedGRPOConfig, ShapedGRPOTrainer, VANEConfig, VANETrainer
else:

    def __getattr__(name: str) -> Any:
        # Lazy, because `--help` and the maths worker must start without importing torch.
        if name in __all__:
            return getattr(import_module(_OUTSIDE_TRAINERS.get(name, ".trainers"), __name__), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted([*globals(), *__all__])
