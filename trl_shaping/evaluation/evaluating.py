"""The `eval` job."""

from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from .._utils.errors import InputError, require_known
from .._utils.names import file_name
from .._utils.settings import Config, load_settings, setting
from .._utils.yaml_text import inline_mapping
from ..runs.locks import write_lock
from ..sampling import LocalModel
from ..sampling.checkpoints import lacks_chat_template
from .episodes import EpisodeArguments, play, require_no_tools_in_training
from .results import (
    OTHER_MULTI_ANSWER_TASK,
    averages,
    guard_results,
    save_results,
    score_task,
)
from .reward_grading import ENVIRONMENT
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
    grader: str | None = setting(None, "set, choice, math, environment, or any reward function, named as in `train`.")
    correct_threshold: float | None = setting(None, "The least reward that counts as correct. By default 1.")
    strict: bool | None = setting(None, "With the math grader, accept only units and the gold's or question's words.")
    trained_on: str | None = setting(None, "mctaco or mmlu_multi. Exact match on the other is reported as EM-OOD.")


@dataclass(kw_only=True)
class EvalModel(LocalModel):
    """A model whose sampling defaults are the VANE paper's."""

    max_new_tokens: int = setting(8192, "The limit on a completion's length.")
    temperature: float = setting(0.6, "0 is greedy.")
    top_p: float = setting(0.95, "The share of the probability to sample from.")


SETTINGS = (EvalArguments, EpisodeArguments, EvalModel)


def evaluate(config: Config = None, **keys: object) -> pd.DataFrame:
    """Sample a model or an adapter on tasks, or score existing completions, and save the results in `output_dir`.

    With `tools` or `environment_factory`, a sample is a whole episode.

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
    args, agent, model = load_settings(SETTINGS, config, keys)
    if not args.output_dir:
        raise InputError("output_dir is not set.")
    model.vllm_kwargs = inline_mapping("vllm_kwargs", model.vllm_kwargs)
    tasks = _load_tasks(args, agent, model)
    sampled = [task for task in tasks if task.samples is None]
    if len(sampled) != (len(tasks) if model.model_name_or_path else 0):
        raise InputError("Set either model_name_or_path, or completions for every task.")
    episode_settings = agent.settings
    if episode_settings and not sampled:
        raise InputError("Episodes are played by a model, so set model_name_or_path in place of completions.")
    if sampled:
        model.prepare()
        if agent.tools is None and agent.environment_factory is None:
            require_no_tools_in_training(model.model_name_or_path)

    folder = Path(args.output_dir)
    files = {"completions": [task.file for task in tasks]}
    settings = sampling_settings(model) | episode_settings if sampled else files
    results = {}
    with write_lock(folder):
        guard_results(folder, settings)
        for task in tasks:
            file = folder / "samples" / f"{file_name(task.label)}.jsonl"
            if episode_settings:
                episodes = play(model, agent, task, file, settings)
                results[task.label] = score_task(task, episodes.texts, episodes)
                continue
            samples = task.samples or sample(model, task.questions, task.num_samples, file)
            results[task.label] = score_task(task, samples)
            if sampled:
                results[task.label].summary["new_token_limit"] = token_limits(model, task.questions)
        overall = averages(results, args.trained_on)
        save_results(folder, settings, results, overall)
    model.unload()
    summaries = {name: result.summary for name, result in results.items()}
    rows = []
    for name, summary in summaries.items():
        for metric, value in summary["metrics"].items():
            rows.append({"task": name, "metric": metric, **value})
    for name, value in overall.items():
        rows.append({"task": name, "metric": "accuracy", **value})
    table = pd.DataFrame(rows)
    table.attrs = {"output_dir": str(folder), "tasks": summaries}
    return table


def _load_tasks(args: EvalArguments, agent: EpisodeArguments, model: LocalModel) -> list[EvalTask]:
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
    given = agent.trainer_arguments()
    has_own_reward = agent.has_own_reward()
    if has_own_reward:
        defaults.setdefault("grader", ENVIRONMENT)
    if given:
        # TRL finds tool calls only in the reply to a chat.
        defaults["chat"] = True
    elif lacks_chat_template(model.model_name_or_path or None, model.trust_remote_code):
        defaults["chat"] = False
    defaults |= inline_mapping("dataset_options", args.dataset_options)
    tasks = [load_entry(entry, defaults, given) for entry in entries]
    if not has_own_reward and any(getattr(task.grader, "name", None) == ENVIRONMENT for task in tasks):
        raise InputError(f"The grader '{ENVIRONMENT}' needs an environment_factory whose environment has get_reward.")
    labels = [task.label for task in tasks]
    if len(set(map(file_name, labels))) < len(labels):
        raise InputError(f"Two tasks have one name: {', '.join(labels)}. Give one a 'label'.")
    if args.trained_on is not None:
        require_known("trained_on", args.trained_on, OTHER_MULTI_ANSWER_TASK)
        if OTHER_MULTI_ANSWER_TASK[args.trained_on] not in labels:
            raise InputError(f"EM-OOD needs {OTHER_MULTI_ANSWER_TASK[args.trained_on]} among the tasks.")
    return tasks
