"""The methods that are plain GRPO with some of TRL's own settings, and so shape nothing."""

import copy
import warnings
from dataclasses import dataclass
from typing import TYPE_CHECKING

from .._utils.errors import InputError
from .base import Setup, ShapingMethod

if TYPE_CHECKING:
    from trl import GRPOConfig


@dataclass
class GRPO(ShapingMethod):
    """Plain GRPO, in which A = (r - mean r) / (std r + ε)."""


@dataclass
class DAPO(GRPO):
    """GRPO with the token-mean loss, and with an upper clip of 0.28 unless `epsilon_high` is set."""

    def trl_settings(self, args: "GRPOConfig") -> "GRPOConfig":
        if getattr(args, "loss_type", None) != "dapo":
            found = f"got '{args.loss_type}'" if args else "the trainer has no args"
            raise InputError(f"The method 'dapo' has the token-mean loss, loss_type 'dapo', but {found}.")
        args = copy.copy(args)
        if args.epsilon_high is None:
            args.epsilon_high = 0.28
        return args

    def check(self, setup: Setup) -> None:
        if setup.is_on_policy:
            warnings.warn(
                "With one update for each rollout, DAPO's higher clip never acts. Raise num_iterations.", stacklevel=1
            )


@dataclass
class EntropyReg(GRPO):
    """GRPO with TRL's entropy bonus in the loss. `entropy_coef` must be set."""

    def trl_settings(self, args: "GRPOConfig") -> "GRPOConfig":
        if not (args and (args.entropy_coef or args.use_adaptive_entropy)):
            raise InputError("The method 'entropy_reg' needs entropy_coef, for which the EARS paper gives no value.")
        return args
