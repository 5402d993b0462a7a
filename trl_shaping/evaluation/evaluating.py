"""The `eval` job."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from .._utils.errors import InputError, require_known
from .._utils.names import file_name
from .._utils.settings import Config, load_settings, setting
from .._utils.yaml_text import inline_mapping
from ..runs.locks import sole_writer
from ..sampling import LocalModel
from ..sampling.checkpoints import lacks_chat_template
from .results import (
    OTHER_MULTI_ANSWER_TASK,
    averages,
    guard_results,
    save_results,
    score_task,
)
from .samples import sample, sampling_settings, token_limits
from .task_entries import EvalTask, load_entry


@dataclass
class EvalArguments:
    tasks: list[str] = setting(
        [], "Known tasks, Hub ids or files, each alone or as a mapping with 'name' and settings."
    )
    output_dir: str | None = setting(None, "Where the samples and results.json go. A second run carries on from it.")
    completions: str | None = setting(None, "A file to score, in place of a model.")
    column: str | None = setting(None, "The column that holds that file's completions.")
    dataset_path: str | None = setting(None, "A folder with local copies of the known tasks.")
    dataset_options: str | None = setting(None, "A mapping of options for every task.")
    num_samples: int | None = setting(None, "Samples a question. By default 32 for AIME and AMC, and 1 for the rest.")
    max_questions: int | None = setting(None, "Use a fixed sample of each task's questions.")
    grader: str | None = setting(None, "set, choice, math, or any reward function, named as in `train`.")
    correct_threshold: float | None = setting(None, "The least reward that counts as correct. By default 1.")
    strict: bool | None = setting(None, "With the math grader, accept only units and the gold's or question's words.")
    trained_on: str | None = setting(None, "mctaco or mmlu_multi. Exact match on the other is reported as EM-OOD.")


@dataclass(kw_only=True)
class EvalModel(LocalModel):
    """A model whose sampling defaults are the VANE paper's."""

    max_new_tokens: int = setting(8192, "The limit on a completion's length.")
    temperature: float = setting(0.6, "0 is greedy.")
    top_p: float = setting(0.95, "The share of the probability to sample from.")


SETTINGS = (EvalArguments, EvalModel)


def evaluate(config: Config = None, **keys: Any) -> pd.DataFrame:
    """Sample a model or an adapter on tasks, or score existing completions, and save the results in `output_dir`.

    Args:
        config: A YAML file, or a mapping of keys.
        **keys: The keys that `trl-shaping eval --help` lists, such as `model_name_or_path`, `tasks`, `num_samples` and
            `output_dir`. They win over the config.

    Returns:
        A row for each metric of each task, with `task`, `metric`, `value`, and the 95% interval's `low` and `high`.
        `attrs["tasks"]` has each task's shares of unreadable and cut-off samples. `compare` takes such tables.

    Examples:
        >>> evaluate(model_name_or_path="runs/ears", tasks=["mctaco"], output_dir="runs/ears/eval")
    """
    args, model = load_settings(SETTINGS, config, keys)
    if not args.output_dir:
        raise InputError("output_dir is not set.")
    model.vllm_kwargs = inline_mapping("vllm_kwargs", model.vllm_kwargs)
    tasks = _load_tasks(args, model)
    sampled = [task for task in tasks if task.samples is None]
    if len(sampled) != (len(tasks) if model.model_name_or_path else 0):
        raise InputError("Set either model_name_or_path, or completions for every task.")
    if sampled:
        model.prepare()

    folder = Path(args.output_dir)
    settings = sampling_settings(model) if sampled else {"completions": [task.file for task in tasks]}
    results = {}
    with sole_writer(folder):
        guard_results(folder, settings)
        for task in tasks:
            file = folder / "samples" / f"{file_name(task.label)}.jsonl"
            samples = task.samples or sample(model, task.questions, task.num_samples, file)
            results[task.label] = score_task(task.label, task.grader, task.questions, samples, task.strict)
            if sampled:
                results[task.label].summary["new_token_limit"] = token_limits(model, task.questions)
        overall = averages(results, args.trained_on)
        save_results(folder, settings, results, overall)
    model.unload()
    summaries = {name: result.summary for name, result in results.items()}
    rows = [
        {"task": t, "metric": m, **value} for t, summary in summaries.items() for m, value in summary["metrics"].items()
    ]
    table = pd.DataFrame([*rows, *({"task": name, "metric": "accuracy", **value} for name, value in overall.items())])
    table.attrs = {"output_dir": str(folder), "tasks": summaries}
    return table


def _load_tasks(args: EvalArguments, model: LocalModel) -> list[EvalTask]:
    entries = args.tasks or ([args.completions] if args.completions else [])
    if not entries:
        raise InputError("Set tasks, or completions to a file that has its own golds.")
    if args.completions and len(entries) > 1:
        raise InputError("With several tasks, give each its file, as in '{name: aime24, completions: FILE}'.")
    shared = {
        name: getattr(args, name)
        for name in ("completions", "column", "num_samples", "max_questions", "grader", "correct_threshold", "strict")
    }
    defaults = {name: value for name, value in (shared | {"path": args.dataset_path}).items() if value is not None}
    if lacks_chat_template(model.model_name_or_path or None, model.trust_remote_code):
        defaults["chat"] = False
    tasks = [load_entry(entry, defaults | inline_mapping("dataset_options", args.dataset_options)) for entry in entries]
    labels = [task.label for task in tasks]
    if len(set(map(file_name, labels))) < len(labels):
        raise InputError(f"Two tasks have one name: {', '.join(labels)}. Give one a 'label'.")
    if args.trained_on is not None:
        require_known("trained_on", args.trained_on, OTHER_MULTI_ANSWER_TASK)
        if OTHER_MULTI_ANSWER_TASK[args.trained_on] not in labels:
            raise InputError(f"EM-OOD needs {OTHER_MULTI_ANSWER_TASK[args.trained_on]} among the tasks.")
    return tasks
