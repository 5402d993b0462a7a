"""The entries of an evaluation's `tasks`, loaded and checked before anything is sampled."""

import random
from collections.abc import Collection
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from datasets import Dataset

from .._utils.errors import InputError, require_known, require_positive
from .._utils.names import call_with, split_entry
from ..tasks import load_task
from ..tasks.catalogue import TASKS
from ..tasks.files import is_file_name
from ..tasks.layouts import Layout
from ..tasks.loading import OPTIONS
from ..tasks.texts import Texts
from ..tasks.worked import GENERATED
from .grading import GRADERS, check_golds, grader_for
from .reward_grading import RewardGrader
from .samples import Question, merge_samples, questions_of, read_for, read_user_task

# The VANE paper reports Avg@32 on these tasks.
_PAPERS_SAMPLES = {"aime24": 32, "aime25": 32, "amc": 32}


@dataclass(kw_only=True)
class Entry:
    """What is said of one task. An entry's other keys are options of `load_task`."""

    split: str = "test"
    path: str | None = None
    label: str | None = None
    num_samples: int | None = None
    max_questions: int | None = None
    grader: Any = None
    completions: str | None = None
    column: str | None = None
    correct_threshold: float = 1.0
    strict: bool = False

    def __post_init__(self) -> None:
        counts = {"num_samples": self.num_samples, "max_questions": self.max_questions}
        require_positive(int, or_zero=False, **{name: count for name, count in counts.items() if count is not None})
        if isinstance(self.correct_threshold, bool) or not isinstance(self.correct_threshold, int | float):
            raise InputError(f"correct_threshold must be a number, but got {self.correct_threshold!r}.")


@dataclass(frozen=True)
class EvalTask:
    label: str
    grader: str | RewardGrader
    questions: list[Question]
    num_samples: int
    # This file holds existing completions, which are graded in place of new samples.
    file: str | None
    # These are the completions that were read from the file.
    samples: list[Texts] | None
    strict: bool


def load_entry(entry: object, defaults: dict[str, Any], agent: Collection[str]) -> EvalTask:
    """`defaults` holds keys and options for entries that do not set them. Its `path` is for known tasks only.

    `agent` has "tools" and "environment_factory" if they are set.
    """
    name, given = split_entry("task", entry)
    takes_path = name in TASKS and name not in GENERATED
    options = {key: value for key, value in defaults.items() if key != "path" or takes_path} | given
    for key in given:
        require_known(f"setting of {name}:", key, [*(field.name for field in fields(Entry)), *OPTIONS])
    parsed = Entry(**{field.name: options.pop(field.name) for field in fields(Entry) if field.name in options})
    reward = None if parsed.grader in (None, *GRADERS) else RewardGrader(parsed.grader, parsed.correct_threshold)
    parsed.completions = parsed.completions and str(parsed.completions)
    texts = None
    if parsed.completions == name:
        rows, texts = read_user_task(name, parsed.column, call_with(f"'{name}'", Layout, options))
    else:
        rows = load_task(name, parsed.split, parsed.path, **options)
    questions = questions_of(rows, keeps_rows=bool(reward or agent))
    samples = None
    if reward is not None:
        unavailable = [] if "environment_factory" in agent else ["environments"]
        reward.check(rows, unavailable if agent else [*unavailable, "completion_ids"])
    grader = reward or _built_in_grader(name, parsed.grader, rows)
    if parsed.strict and grader != "math" and "strict" in given:
        raise InputError(f"strict is a setting of the math grader, which '{name}' does not use.")
    if texts is not None:
        questions, samples = merge_samples(questions, texts)

    # With a fixed shuffle, a larger max_questions keeps every question of a smaller one.
    order = list(range(len(questions)))
    random.Random(0).shuffle(order)
    kept = sorted(order[: parsed.max_questions])
    questions = [questions[i] for i in kept]
    samples = samples and [samples[i] for i in kept]
    if parsed.completions and samples is None:
        samples = read_for(questions, parsed.completions, parsed.column)
    label = str(parsed.label or (Path(name).stem if is_file_name(name) else name))
    return EvalTask(
        label,
        grader,
        questions,
        parsed.num_samples or _PAPERS_SAMPLES.get(name, 1),
        parsed.completions,
        samples,
        parsed.strict,
    )


def _built_in_grader(name: str, chosen: str | None, rows: Dataset) -> str:
    if "answer" not in rows.column_names:
        raise InputError(
            f"'{name}' has no golds to evaluate against. Its columns: {', '.join(rows.column_names)}. Add an 'answer' "
            "column, name the task that it answers, or give a reward function as the grader."
        )
    golds = list(rows["answer"])
    if not all(isinstance(gold, str) for gold in golds):
        raise InputError(
            f"The golds of '{name}' must be text, so answer_format='raw' needs a reward function as grader."
        )
    grader = chosen or (
        "set" if name in ("mctaco", "mmlu_multi", "number_sets", "number_sets_hard") else grader_for(golds)
    )
    check_golds(grader, golds, name)
    return grader
