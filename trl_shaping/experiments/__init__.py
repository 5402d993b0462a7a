"""Whole jobs as functions. Each takes a config's path or mapping, or its keys as keywords, and a keyword wins."""

from typing import TYPE_CHECKING

from .._utils.lazy import lazy_attributes
from .finetuning import sft
from .preview_result import Preview
from .previewing import preview
from .quick_start import quickstart
from .reward_modelling import train_reward_model
from .self_check.checking import check
from .suite.scoring import scorecard
from .sweeps.scheduling import sweep
from .training import train
from .warm_starting import warm_start

__all__ = [
    "Preview",
    "check",
    "preview",
    "quickstart",
    "scorecard",
    "sft",
    "sweep",
    "train",
    "train_reward_model",
    "warm_start",
]

if TYPE_CHECKING:
    from .async_training import train_async as train_async

# `train_async` is imported on first use, because it needs a newer TRL than the rest.
__getattr__ = lazy_attributes(__name__, {"train_async": ".async_training"})
