"""From a path to a run: our rollout log, another trainer's log, a file of rollouts, or only TRL's metrics."""

import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from .._utils.errors import InputError
from ..runs.history_files import is_history_file
from .importers.layouts import logged_files, output_dir_of
from .log import FOLDER, batch_files
from .run import PathLike, Run

if TYPE_CHECKING:
    from ..answers.identity import AnswerExtractor

Runs = PathLike | Sequence[PathLike] | Mapping[str, PathLike | Run]
HOW_TO_LOG = "Train with log_rollouts set to true, or in stock TRL with log_completions"


def read_rollouts(run: PathLike) -> pd.DataFrame:
    """Read a run's whole rollout log into memory, with a row for each rollout in the order of training.

    Args:
        run: The `output_dir` of a run with `log_rollouts`.

    Examples:
        >>> read_rollouts("runs/ears").groupby("step")["reward"].mean()
    """
    return open_run(run, needs_rollouts=True).table()


def open_run(
    location: PathLike | Run,
    *,
    needs_rollouts: bool = False,
    columns: Mapping[str, Any] | None = None,
    answer_extractor: "str | AnswerExtractor" = "auto",
    decimal: str | None = None,
    correctness_reward: str | Sequence[str] | None = None,
    correct_threshold: float | None = None,
) -> Run:
    if isinstance(location, Run):
        return location
    if not math.isfinite(correct_threshold or 0):
        raise InputError(f"correct_threshold must be a finite number, but got {correct_threshold}.")
    path = Path(location).expanduser()
    files = _log_files(path)
    foreign = logged_files(path) if _is_foreign(path) else []
    if foreign:
        # These take most of a second to import, and TRL's metrics do not need them.
        from ..answers.identity import answer_reader
        from .importers.converting import import_rollouts

        run = Run(path, [], output_dir_of(foreign[0]))
        import_rollouts(run, foreign, columns or {}, answer_reader(answer_extractor), decimal)
    elif columns or decimal or answer_extractor != "auto":
        raise InputError(
            f"columns, decimal and answer_extractor are for a file or another trainer's log, and '{path}' is neither."
        )
    elif files:
        log_folder = files[0].parent
        # If the log was moved aside, the folder above it now belongs to a later run.
        run = Run(path, files, log_folder.parent if log_folder.name == FOLDER else None)
    else:
        run = Run(path, [], path.parent if path.is_file() else path)
    if not run.files and (needs_rollouts or "reward" not in run.history):
        raise _nothing_to_read(run, needs_rollouts)
    run.correctness_reward = correctness_reward
    run.correct_threshold = correct_threshold
    return run


def _nothing_to_read(run: Run, needs_rollouts: bool) -> InputError:
    if not run.path.exists():
        return InputError(f"'{run.path}' has no rollout log. There is no such folder or file.")
    if needs_rollouts:
        return InputError(f"'{run.path}' has no rollout log. {HOW_TO_LOG}.")
    if run.history.last_step >= 0:
        return InputError(f"The metrics in '{run.path}' have no reward yet, or are not those of GRPO or RLOO.")
    return InputError(
        f"'{run.path}' has no rollout log, and no metrics. TRL writes those in trainer_state.json with each "
        "checkpoint and when you call trainer.save_state(), and for TensorBoard if report_to names it."
    )


def open_runs(runs: Runs, **options: Any) -> dict[str, Run]:
    """Paths are named by the part in which they differ. A sweep's folder stands for all of its runs."""
    if isinstance(runs, Mapping):
        named = {str(name): run for name, run in runs.items()}
    else:
        paths = []
        for given in [runs] if isinstance(runs, str | os.PathLike) else runs:
            path = Path(given).expanduser().resolve()
            paths += _runs_of_sweep(path) or [path]
        shared = os.path.commonpath([path.parent for path in paths] or [Path()])
        named = {path.relative_to(shared).as_posix(): path for path in paths}
    if not named:
        raise InputError("No run is given.")
    reading = {key: options.pop(key) for key in ("columns", "answer_extractor", "decimal") if key in options}
    is_foreign = {name: not isinstance(run, Run) and _is_foreign(Path(run).expanduser()) for name, run in named.items()}
    opened = {}
    for name, run in named.items():
        # The options for reading go to other trainers' logs. If there is none, `open_run` refuses them.
        takes_them = is_foreign[name] or not any(is_foreign.values())
        opened[name] = open_run(run, **options, **(reading if takes_them else {}))
    return opened


def _is_foreign(path: Path) -> bool:
    """Whether it holds rollouts that are not in our format."""
    return not (_log_files(path) or is_history_file(path)) and bool(logged_files(path))


def _log_files(path: Path) -> list[Path]:
    """The batches of a run's log, in the order of training."""
    return list((batch_files(path / FOLDER) or batch_files(path)).values())


def _runs_of_sweep(path: Path) -> list[Path]:
    """The runs in a sweep's folder that have begun to train."""
    if _log_files(path) or logged_files(path):
        return []
    folders = sorted(path.glob("**/seed-[0-9]*"))
    return [run for run in folders if _log_files(run) or "reward" in Run(run, [], run).history]
