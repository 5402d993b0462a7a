"""Reading a run's rollouts, replaying them under other methods, and reporting on runs. No policy is loaded."""

from typing import TYPE_CHECKING

from .._utils.lazy import lazy_attributes

__all__ = [
    "Diagnosis",
    "Replay",
    "Scorecard",
    "curves",
    "diagnose",
    "pass_at_k",
    "plot_curves",
    "plot_pass_at_k",
    "read_rollouts",
    "read_scorecard",
    "replay",
    "uncertainty_quantiles",
    "write_report",
]
_MODULES = {
    "Diagnosis": ".diagnosis_result",
    "Replay": ".replay_result",
    "Scorecard": ".scorecards",
    "curves": ".measures",
    "diagnose": ".diagnosis",
    "pass_at_k": ".measures",
    "plot_curves": ".plots",
    "plot_pass_at_k": ".plots",
    "read_rollouts": "..rollouts.opening",
    "read_scorecard": ".scorecards",
    "replay": ".replaying",
    "uncertainty_quantiles": ".measures",
    "write_report": ".report.page",
}

if TYPE_CHECKING:
    from ..rollouts.opening import read_rollouts
    from .diagnosis import diagnose
    from .diagnosis_result import Diagnosis
    from .measures import curves, pass_at_k, uncertainty_quantiles
    from .plots import plot_curves, plot_pass_at_k
    from .replay_result import Replay
    from .replaying import replay
    from .report.page import write_report
    from .scorecards import Scorecard, read_scorecard
else:
    # Lazy, because reading a log must not import torch, which replay and the report need.
    __getattr__ = lazy_attributes(__name__, _MODULES)
