"""Reading a run's rollouts, replaying them under other methods, and reporting on runs. No policy is loaded."""

from .measures import curves, pass_at_k, uncertainty_quantiles
from .plots import plot_curves, plot_pass_at_k
from .replaying import Replay, replay
from .report import write_report
from .runs import read_rollouts

__all__ = [
    "Replay",
    "curves",
    "pass_at_k",
    "plot_curves",
    "plot_pass_at_k",
    "read_rollouts",
    "replay",
    "uncertainty_quantiles",
    "write_report",
]
