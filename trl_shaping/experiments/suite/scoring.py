"""The `scorecard` job."""

import gc
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
import torch
import transformers
from joblib import Parallel, cpu_count, delayed, parallel_config
from tqdm.auto import tqdm

from ..._utils.errors import InputError, require_known, require_positive
from ..._utils.files import atomic_write
from ..._utils.names import file_name, numbered
from ..._utils.settings import Config, load_settings, setting
from ...analysis.scorecards import BASELINE, COLUMNS, KEY, START, Scorecard, read_scorecard, write_scores
from ...methods.registry import BY_NAME
from ...runs.locks import write_lock
from ...tasks.toy_tasks import SINGLE_TURN, SUITE
from .candidates import Candidate, build_candidate
from .starts import ready_start
from .trials import check_candidate, start_scores, trial_scores


@dataclass
class ScorecardArguments:
    method: list[str] = setting(
        [],
        "The rows. Each is a method as in `train`, a list such as '[maxrl, repeat_penalty]', or a mapping with "
        "settings such as '{method: maxrl, dynamic_sampling: true}'. GRPO is always run.",
    )
    tasks: list[str] = setting(
        [task.name for task in SINGLE_TURN],
        "Some of the suite's tasks. By default the six of one turn, without corridor.",
    )
    seeds: list[int] = setting([1, 2, 3, 4, 5], "Each gives its own instance of a task. By default 1 to 5.")
    output_dir: str = setting("runs/scorecard", "For the starting models, scores.csv and scorecard.png.")
    jobs: int | None = setting(None, "How many runs train at once. By default one for each core, up to 16.")
    log_rollouts: bool = setting(False, "Keep each run's rollout log, for `diagnose`, `replay` and `report`.")


SETTINGS = (ScorecardArguments,)
# A run gets a file of this name once its rollout log is complete.
_LOG_IS_WHOLE = "logged"


class _Trial(NamedTuple):
    method: str
    task: str
    seed: int
    # The start has no candidate, since it is scored and not trained.
    candidate: Candidate | None

    @property
    def key(self) -> tuple[str, str, int]:
        """The values of the columns `KEY` in this run's row of scores."""
        return self.method, self.task, self.seed

    def folder(self, root: Path) -> Path:
        return root / self.task / file_name(self.method).strip("_") / f"seed-{self.seed}"

    def lacks_log(self, root: Path) -> bool:
        return self.candidate is not None and not (self.folder(root) / _LOG_IS_WHOLE).exists()


def scorecard(config: Config = None, **keys: object) -> Scorecard:
    """Train methods on the diagnostic suite with a CPU, and compare each with GRPO.

    A built-in method's stored scores are used again, so a second call carries on. A method of your own is always
    trained users_own, since its code may have changed.

    Args:
        config: A YAML file, or a mapping of keys.
        **keys: `method` lists the rows to compare. `tasks`, `seeds`, `output_dir`, `jobs` and `log_rollouts` are as
            `trl-shaping scorecard --help` describes them. They win over the config.

    Examples:
        >>> print(scorecard(method=["maxrl", MyMethod(strength=0.5)], tasks=["rare_success"]))
    """
    (args,) = load_settings(SETTINGS, config, keys)
    trials = _plan(args)
    root = Path(args.output_dir).expanduser()
    file = root / "scores.csv"
    picture = root / "scorecard.png"
    # The stored scores of a user's own method are dropped, since its code may have changed.
    users_own = {trial.method for trial in trials if trial.candidate and not trial.candidate.is_built_in}
    with write_lock(root):
        stored = read_scorecard(file).scores.to_dict("records") if file.exists() else []
        rows = {tuple(row[name] for name in KEY): row for row in stored if row["method"] not in users_own}
        due = [trial for trial in trials if trial.key not in rows or (args.log_rollouts and trial.lacks_log(root))]
        # The file keeps the order of the plan, in whatever order the runs finish.
        rows = {trial.key: {} for trial in trials} | rows
        for row in _run(due, root, args):
            rows[tuple(row[name] for name in KEY)] = row
            write_scores(file, pd.DataFrame(filter(None, rows.values()), columns=COLUMNS))
        card = Scorecard(pd.DataFrame([rows[trial.key] for trial in trials], columns=COLUMNS), picture)
        with atomic_write(picture) as unfinished:
            card.plot().savefig(unfinished, dpi=110)
    return card


def _plan(args: ScorecardArguments) -> list[_Trial]:
    if not (args.tasks and args.seeds):
        raise InputError("tasks and seeds must each name at least one.")
    for task in args.tasks:
        require_known("task", task, SUITE)
    for seed in args.seeds:
        require_positive(int, or_zero=True, seed=seed)
    require_positive(int, jobs=1 if args.jobs is None else args.jobs)
    candidates = list(map(build_candidate, [BASELINE, *args.method]))
    # A user's method whose label is taken gets a number, so that its scores never mix with another's.
    taken = [START, *BY_NAME]
    wanted = [candidate.label for candidate in candidates if not candidate.is_built_in]
    user_labels = iter(numbered([*taken, *wanted])[len(taken) :])
    labelled = []
    for candidate in candidates:
        label = candidate.label if candidate.is_built_in else next(user_labels)
        labelled.append((label, candidate))
    if args.method and not any(task in args.tasks for candidate in candidates[1:] for task in candidate.tasks):
        raise InputError(f"'{labelled[1][0]}' runs only on {', '.join(candidates[1].tasks)}, which tasks leaves out.")
    for candidate in candidates:
        check_candidate(candidate)
    # A method, task or seed that is named twice is run once.
    trials = {}
    for label, trained in [(START, None), *labelled]:
        for task, seed in product(args.tasks, args.seeds):
            if trained is None or task in trained.tasks:
                trial = _Trial(label, task, seed, trained)
                trials[trial.key] = trial
    return list(trials.values())


def _run(trials: Sequence[_Trial], root: Path, args: ScorecardArguments) -> Iterator[dict[str, Any]]:
    """Each run has one thread, so that its result does not depend on `jobs`."""
    jobs = args.jobs or min(cpu_count(), 16)
    threads = torch.get_num_threads()
    calls = [delayed(_scored)(trial, root.resolve(), args.log_rollouts, jobs > 1) for trial in trials]
    try:
        with parallel_config("loky", inner_max_num_threads=1):
            done = Parallel(jobs, return_as="generator_unordered", batch_size=1)(calls)
            yield from tqdm(done, "Scorecard", len(calls), unit="run", disable=not calls)
    finally:
        torch.set_num_threads(threads)


def _scored(trial: _Trial, root: Path, is_logged: bool, is_worker: bool) -> dict[str, Any]:
    torch.set_num_threads(1)
    transformers.logging.disable_progress_bar()
    if is_worker and not gc.get_freeze_count():
        # A trainer collects garbage as it starts, which takes half a second over all that is imported.
        gc.freeze()
    task = SUITE[trial.task](trial.seed)
    start = ready_start(task, root / task.name / START / f"seed-{task.seed}")
    if trial.candidate is None:
        scores = start_scores(task, start)
    else:
        scores = trial_scores(task, start, trial.candidate, trial.folder(root), is_logged)
        if is_logged:
            (trial.folder(root) / _LOG_IS_WHOLE).touch()
    return dict(zip(KEY, trial.key, strict=True)) | {name: round(value, 2) for name, value in scores.items()}
