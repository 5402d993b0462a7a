"""Reading a run's rollouts, replaying them under other methods, and reporting on runs. No policy is loaded."""

from .diagnosis import Diagnosis, diagnose
from .measures import curves, pass_at_k, uncertainty_quantiles
from .opening import read_rollouts
from .plots import plot_curves, plot_pass_at_k
from .replay_result import Replay
from .replaying import replay
from .report.page import write_report
from .scorecards import Scorecard, read_scorecard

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
