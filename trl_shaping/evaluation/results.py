"""From verdicts to each task's metrics, the papers' averages and a file."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from statistics import fmean
from typing import Any

from .._utils.errors import InputError
from .._utils.files import write_text_atomically
from .._utils.plain import as_plain
from ..answers.choices import gold_choices
from ..runs.journal import require_same_settings
from ..runs.versions import require_readable
from ..tasks.prompts import question_of
from ..tasks.texts import Texts
from .grading import Graded, grade
from .intervals import Estimate, estimate, mean_estimate
from .metrics import load_metric
from .samples import Episodes
from .task_entries import EvalTask

RESULTS_FILE = "results.json"
FORMAT_VERSION = 2
# These metrics are means and not shares. Each has the key under which a question lists its samples' values.
MEANS = {"reward": "rewards", "turns": "turns", "failed_calls": "failed_calls"}

OTHER_MULTI_ANSWER_TASK = {"mctaco": "mmlu_multi", "mmlu_multi": "mctaco"}
VANE_AVERAGES = {
    "id_average": ("aime24", "aime25", "amc", "math500", "minerva", "olympiadbench"),
    "ood_average": ("arc_challenge", "mmlu_pro"),
}


@dataclass(frozen=True)
class TaskResult:
    summary: dict[str, Any]
    per_question: dict[str, list[float]]
    questions: list[dict[str, Any]]


def score_task(task: EvalTask, samples: Sequence[Texts], episodes: Episodes | None = None) -> TaskResult:
    grader = task.grader
    questions = task.questions
    golds = [question.gold for question in questions]
    texts = [[text for text, _ in row] for row in samples]
    if isinstance(grader, str):
        graded = grade(grader, questions, texts, task.label, task.strict)
    else:
        rewards = episodes.rewards if episodes else grader.rewards(questions, texts, task.label)
        graded = grader.verdicts(rewards, task.label)
    verdicts = [[bool(one.is_correct) for one in row] for row in graded]
    fewest = min(map(len, verdicts))
    most = max(map(len, verdicts))
    sizes = sorted({2**power for power in range(fewest.bit_length())} | {fewest})
    values = load_metric("pass_at_k").compute(predictions=verdicts, k=sizes, per_question=True)
    average = values.pop("avg")
    if fewest == most > 1:
        values = {f"avg@{most}": average} | values
    if grader == "set":
        values = _set_metrics(golds, graded) | (values if most > 1 else {})

    flat = list(chain(*graded))
    endings = [ending for _, ending in chain(*samples)]
    summary: dict[str, Any] = {
        "grader": grader if isinstance(grader, str) else grader.name,
        **({"strict": True} if task.strict and grader == "math" else {}),
        "questions": len(questions),
        "samples": len(flat),
        "unreadable": fmean(one.answer is None for one in flat) if isinstance(grader, str) else None,
        "cut_off": fmean(ending == "length" for ending in endings) if any(endings) else None,
        "grader_failures": sum(one.is_correct is None for one in flat),
        "metrics": {metric: estimate(column) for metric, column in values.items()},
    }
    details = []
    for question, row, correct in zip(questions, graded, verdicts, strict=True):
        answers = [one.answer for one in row]
        details.append(
            {
                "question": question_of(question.prompt),
                "gold": as_plain(question.gold),
                "answers": answers,
                "correct": correct,
            }
        )
    means: dict[str, Any] = {} if isinstance(grader, str) else {"reward": rewards}
    for metric, rows in (means | (episodes.counts if episodes else {})).items():
        # None counts as 0, as in TRL's sum of rewards.
        summary["metrics"][metric] = mean_estimate([fmean(value or 0 for value in row) for row in rows])
        for detail, of_question in zip(details, rows, strict=True):
            detail[MEANS[metric]] = of_question
    return TaskResult(summary, values | {"avg": average}, details)


def averages(results: Mapping[str, TaskResult], trained_on: str | None) -> dict[str, Estimate]:
    """The papers' averages over tasks, each only if all of its tasks were evaluated. Avg@n equals Pass@1."""
    groups: dict[str, tuple[str, ...]] = dict(VANE_AVERAGES)
    if trained_on:
        groups["em_ood"] = (OTHER_MULTI_ANSWER_TASK[trained_on],)
    found = {}
    for name, tasks in groups.items():
        if all(task in results for task in tasks):
            found[name] = estimate(*(results[task].per_question["avg"] for task in tasks))
    return found


def read_results(folder: Path) -> dict[str, Any]:
    file = folder / RESULTS_FILE
    try:
        results: dict[str, Any] = json.loads(file.read_bytes())
        require_readable(file, results["format_version"], FORMAT_VERSION)
    except (OSError, json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError) as error:
        raise InputError(f"'{file}' does not hold the results of an evaluation: {error}") from error
    return results


def guard_results(folder: Path, settings: dict[str, Any]) -> None:
    if (folder / RESULTS_FILE).exists():
        require_same_settings(folder / RESULTS_FILE, read_results(folder)["settings"], settings)


def save_results(
    folder: Path, settings: dict[str, Any], results: Mapping[str, TaskResult], overall: Mapping[str, Estimate]
) -> None:
    content = {
        "format_version": FORMAT_VERSION,
        "settings": settings,
        "averages": overall,
        "tasks": {name: result.summary for name, result in results.items()},
        "questions": {name: result.questions for name, result in results.items()},
    }
    write_text_atomically(folder / RESULTS_FILE, json.dumps(content, indent=1) + "\n")


def _set_metrics(golds: Sequence[str], graded: Sequence[Sequence[Graded]]) -> dict[str, list[float]]:
    """A question's value is the mean over its samples."""
    predictions = []
    references = []
    for gold, row in zip(golds, graded, strict=True):
        predictions += [one.answer.split(", ") if one.answer else [] for one in row]
        references += [sorted(gold_choices(gold))] * len(row)
    values = load_metric("set_match").compute(predictions=predictions, references=references, per_question=True)
    means = {}
    for metric, column in values.items():
        stream = iter(column)
        means[metric] = [fmean(islice(stream, len(row))) for row in graded]
    return means
