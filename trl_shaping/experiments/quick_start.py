"""The `quickstart` job: warm-start a tiny model on careless traces, then let each method repair it."""

import json
import os
import shutil
from pathlib import Path
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from .._utils.files import atomic_write, write_text_atomically
from ..analysis import write_report
from ..evaluation import evaluate
from ..runs.locks import write_lock
from .training import build_trainer
from .warm_starting import run_quietly, train_tiny_model

MAX_NEW_TOKENS = 28
TRAINING = {
    "dataset_name": "number_sets",
    "reward_funcs": ["set_correctness_reward", "think_answer_format_reward"],
    "max_steps": 150,
    "per_device_train_batch_size": 32,
    "num_generations": 8,
    "max_completion_length": MAX_NEW_TOKENS,
    "learning_rate": 3e-4,
    "log_uncertainty": True,
}
METHODS: dict[str, dict[str, Any]] = {"grpo": {}, "ears": {}, "vane": {"vane_embedding_model": "policy"}}


def quickstart(output_dir: str | os.PathLike[str] = "runs/quickstart", seed: int = 0) -> pd.DataFrame:
    """Train a tiny model with GRPO, EARS and VANE on a CPU, and return each one's exact match `before` and `after`.

    Args:
        output_dir: It gets the configs, the models, `summary.json`, `quickstart.png` and `report.html`.
        seed: The seed of the model, its training and its evaluation.
    """
    folder = Path(output_dir)
    with write_lock(folder):
        return _compare_methods(folder, seed)


def _compare_methods(folder: Path, seed: int) -> pd.DataFrame:
    print("Warm start", flush=True)
    start = train_tiny_model(folder, seed)
    before = _exact_match(start, seed)
    summary = {}
    histories = {}
    for number, (method, settings) in enumerate(METHODS.items(), start=1):
        print(f"{method.upper()} ({number} of {len(METHODS)})", flush=True)
        config = {"method": method, "model_name_or_path": str(start), **TRAINING, **settings, "seed": seed}
        histories[method] = run_quietly(build_trainer, config, folder / method)
        summary[method] = {"before": before, "after": _exact_match(folder / method, seed)}

    write_text_atomically(folder / "summary.json", json.dumps(summary, indent=2) + "\n")
    with atomic_write(folder / "quickstart.png") as picture:
        _plot(histories, summary).savefig(picture, dpi=120)
    write_report([folder / method for method in METHODS], folder / "report.html")
    return pd.DataFrame(summary).T.rename_axis("method")


def _exact_match(model: Path, seed: int) -> float:
    """The model's sampled exact match on the test prompts."""
    # The report finds the results here. Those of an earlier quickstart belong to other weights.
    results = model / "quickstart-eval"
    shutil.rmtree(results, ignore_errors=True)
    sampling = {"max_new_tokens": MAX_NEW_TOKENS, "temperature": 1, "top_p": 1, "seed": seed, "batch_size": 250}
    scores = evaluate(sampling, model_name_or_path=model, tasks=["number_sets"], output_dir=results)
    return float(scores.set_index("metric")["value"]["exact_match"])


def _plot(histories: dict[str, list[dict[str, Any]]], summary: dict[str, dict[str, float]]) -> Figure:
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    curves, bars = figure.subplots(1, 2, width_ratios=(3, 2))
    for method, history in histories.items():
        logs = pd.DataFrame(history).dropna(subset="reward")
        curves.plot(logs["step"], logs["reward"], label=method.upper())
    curves.set(xlabel="Step", ylabel="Reward before shaping (at most 2)", title="Training")
    curves.legend()
    percent = {"Warm start": 100 * summary["grpo"]["before"]}
    for method, scores in summary.items():
        percent[method.upper()] = 100 * scores["after"]
    # The warm start is grey, and each method has the colour of its curve.
    colours = ["0.6", *(line.get_color() for line in curves.lines)]
    drawn = bars.bar(list(percent), list(percent.values()), color=colours)
    bars.bar_label(drawn, fmt="%.1f")
    bars.set(ylabel="Sampled exact match (%)", ylim=(0, 108), title="Test prompts")
    return figure
