"""`AsyncShapedGRPOConfig`. A checkpoint's `training_args.bin` refers to it by this module's name."""

from dataclasses import dataclass, fields, make_dataclass
from typing import Any

from .._utils.settings import setting
from ..methods import EARS, VANE
from ..methods.registry import configured_method
from .configs import AllMethodsConfig
from .contract import async_trl

_SHARED_KEYS = ("ears_", "vane_", "answer_extractor", "correctness_reward", "correct_threshold")
_WithMethodKeys: Any = make_dataclass(
    "_WithMethodKeys",
    [
        (own.name, own.type, setting(own.default, own.metadata["help"]))
        for own in fields(AllMethodsConfig)
        if own.name.startswith(_SHARED_KEYS)
    ],
    bases=(async_trl().AsyncGRPOConfig,),
)


@dataclass
class AsyncShapedGRPOConfig(_WithMethodKeys):
    """The settings of `AsyncShapedGRPOTrainer`. It also takes every setting of TRL's `AsyncGRPOConfig`.

    The keys `ears_*`, `vane_*`, `answer_extractor`, `correctness_reward` and `correct_threshold` are those of
    `EARSConfig` and `VANEConfig`.

    Args:
        reward_weights: A weight for each reward function. By default all are 1.
    """

    reward_weights: list[float] | None = setting(None, "A weight for each reward function. By default all are 1.")

    def __post_init__(self) -> None:
        for kind in (EARS, VANE):
            configured_method(kind, self)  # which checks the settings
        super().__post_init__()
