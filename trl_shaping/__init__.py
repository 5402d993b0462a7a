"""Reward and advantage shaping for TRL's GRPO."""

from importlib.metadata import version
from typing import TYPE_CHECKING

from ._utils.lazy import lazy_attributes

__version__ = "0.1.0"

__all__ = [
    "DiagnosisCallback",
    "EARSConfig",
    "EARSTrainer",
    "ProcessRewardConfig",
    "ProcessRewardTrainer",
    "ShapedGRPOConfig",
    "ShapedGRPOTrainer",
    "VANEConfig",
    "VANETrainer",
]
# `import *` must keep working on an older TRL, which has no async trainer.
if tuple(map(int, version("trl").split(".")[:2])) >= (1, 20):
    __all__ += ["AsyncShapedGRPOConfig", "AsyncShapedGRPOTrainer"]
_OUTSIDE_TRAINERS = {
    "AsyncShapedGRPOConfig": ".trainers.async_config",
    "AsyncShapedGRPOTrainer": ".trainers.asynchronous.trainer",
    "DiagnosisCallback": ".trainers.logs.live_diagnosis",
    "ProcessRewardConfig": ".reward_model.config",
    "ProcessRewardTrainer": ".reward_model.trainer",
}

if TYPE_CHECKING:
    from .reward_model.config import ProcessRewardConfig
    from .reward_model.trainer import ProcessRewardTrainer
    from .trainers import EARSConfig, EARSTrainer, ShapedGRPOConfig, ShapedGRPOTrainer, VANEConfig, VANETrainer
    from .trainers.async_config import AsyncShapedGRPOConfig
    from .trainers.asynchronous.trainer import AsyncShapedGRPOTrainer
    from .trainers.logs.live_diagnosis import DiagnosisCallback
else:
    # Lazy, because `--help` and the maths worker must start without importing torch.
    __getattr__ = lazy_attributes(__name__, dict.fromkeys(__all__, ".trainers") | _OUTSIDE_TRAINERS)

    def __dir__() -> list[str]:
        return sorted([*globals(), *__all__])
