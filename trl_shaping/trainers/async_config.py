"""`AsyncShapedGRPOConfig`. A checkpoint's `training_args.bin` refers to it by this module's name."""

from dataclasses import dataclass, fields, make_dataclass
from typing import Any

from .._utils.errors import require_positive
from .._utils.settings import setting
from ..methods import EARS, VANE
from ..methods.registry import method_entry
from .checks.pairing import ShapingSettings
from .configs import AllMethodsConfig
from .contract import async_trl

_SHARED_KEYS = ("ears_", "vane_", "answer_extractor", "correctness_reward", "correct_threshold")
_WithMethodKeys: Any = make_dataclass(
    "_WithMethodKeys",
    [
        (declared.name, declared.type, setting(declared.default, declared.metadata["help"]))
        for declared in fields(AllMethodsConfig)
        if declared.name.startswith(_SHARED_KEYS)
    ],
    bases=(async_trl().AsyncGRPOConfig,),
)


@dataclass
class AsyncShapedGRPOConfig(ShapingSettings, _WithMethodKeys):
    """The settings of `AsyncShapedGRPOTrainer`. It also takes every setting of TRL's `AsyncGRPOConfig`.

    The keys `ears_*`, `vane_*`, `answer_extractor`, `correctness_reward` and `correct_threshold` are those of
    `EARSConfig` and `VANEConfig`.

    Args:
        reward_weights: A weight for each reward function. By default all are 1.
        log_rollouts: Save each scored rollout in `output_dir/rollouts`, for `replay`, `diagnose` and the report.
        log_rollouts_steps: Log the rollouts once in this many steps.
        source_column: The column that says where a row came from. Rewards and methods may then have `sources`.
        diagnose_while_training: Log one line when a trouble first shows in the metrics, as `DiagnosisCallback` does.
    """

    _trainer_name = "AsyncShapedGRPOTrainer"

    reward_weights: list[float] | None = setting(None, "A weight for each reward function. By default all are 1.")
    log_rollouts: bool = setting(True, "Save each scored rollout, with its advantage, in output_dir/rollouts.")
    log_rollouts_steps: int = setting(1, "Log the rollouts once in this many steps.")
    source_column: str | None = setting(None, "The column that says where a row came from, for `sources` and metrics.")
    diagnose_while_training: bool = setting(True, "Log one line when a trouble first shows in the metrics.")

    def __post_init__(self) -> None:
        require_positive(int, log_rollouts_steps=self.log_rollouts_steps)
        for kind in (EARS, VANE):
            # Building the method checks its settings.
            method_entry(kind, self)
        super().__post_init__()
