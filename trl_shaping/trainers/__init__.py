"""`GRPOTrainer` subclasses and their configs. No other package touches `GRPOTrainer`'s private members."""

from .configs import EARSConfig, ShapedGRPOConfig, VANEConfig
from .papers import EARSTrainer, VANETrainer
from .shaped import ShapedGRPOTrainer

__all__ = ["EARSConfig", "EARSTrainer", "ShapedGRPOConfig", "ShapedGRPOTrainer", "VANEConfig", "VANETrainer"]
