"""A trainer for each paper."""

from trl import GRPOConfig

from ..methods import EARS, VANE, ShapingMethod
from .configs import configured
from .shaped import ShapedGRPOTrainer


class EARSTrainer(ShapedGRPOTrainer):
    """`GRPOTrainer` with EARS's advantages, set by an `EARSConfig`. `methods=[VANE()]` adds VANE."""

    def _own_methods(self, args: GRPOConfig | None) -> list[ShapingMethod]:
        return [*super()._own_methods(args), configured(EARS, args)]


class VANETrainer(ShapedGRPOTrainer):
    """`GRPOTrainer` with VANE's rewards, set by a `VANEConfig`. `methods=[EARS()]` adds EARS."""

    def _own_methods(self, args: GRPOConfig | None) -> list[ShapingMethod]:
        return [*super()._own_methods(args), configured(VANE, args)]
