"""What the parts of `ShapedGRPOTrainer` have in common."""

import logging
from functools import cached_property
from typing import Any

from accelerate.utils import is_peft_model
from torch import Tensor
from trl import GRPOTrainer

from ..methods import ShapingMethod
from ..methods.stack import MethodStack
from .configs import ShapedGRPOConfig

logger = logging.getLogger(__name__)


class TrainerPart(GRPOTrainer):
    _stack: MethodStack
    _said: frozenset[str] = frozenset()

    def _setting(self, name: str) -> Any:
        """A plain `GRPOConfig` gives the default."""
        return getattr(self.args, name, getattr(ShapedGRPOConfig, name))

    def _say_once(self, message: str) -> None:
        if message not in self._said and self.accelerator.is_main_process:
            logger.warning(message)
        self._said |= {message}

    @cached_property
    def _causal_lm(self) -> Any:
        model = self.accelerator.unwrap_model(self.model, keep_torch_compile=False)
        # A PeftModel generates through its base model, so a hook on it would never fire.
        return model.get_base_model() if is_peft_model(model) else model

    @property
    def _top_k(self) -> int | None:
        """That of the uncertainty, if the run takes it."""
        is_logged = self._setting("log_rollouts") and self._setting("log_uncertainty")
        return self._stack.top_k or (getattr(self.args, "ears_top_k", ShapingMethod.top_k) if is_logged else None)

    @property
    def _total_steps(self) -> int:
        return int(max(self.state.max_steps, self.args.max_steps, 1))  # the state has 0 until training starts


def loss_mask(inputs: dict[str, Any]) -> Tensor:
    """1 for the tokens that TRL's loss counts."""
    mask: Tensor = inputs["completion_mask"] * inputs.get("tool_mask", 1)
    return mask
