"""`trl-shaping quickstart`: warm-start a tiny model on careless traces, then let each method repair it."""

import argparse
import json
import random
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import transformers
import yaml
from matplotlib.figure import Figure
from transformers import ProgressCallback

from ..answers.tags import think_answer
from ..rewards import set_correctness_reward
from ..sampling import LocalModel, Request
from ..tasks import load_task
from ..tasks.number_sets import number_item, questions, verdicts
from ..tasks.prompts import PromptStyle
from . import sft, train
from .running import train_and_save
from .tiny_model import save_tiny_model

MISS_RATE = 0.4  # how often a warm-start trace overlooks a correct option
MAX_NEW_TOKENS = 28
COMMON = {
    "use_cpu": True,
    "bf16": False,
    "activation_checkpointing": False,
    "save_strategy": "no",
    "report_to": "none",
    "logging_steps": 10,
    "overwrite_output_dir": True,
}
WARM_START = {"max_steps": 1000, "per_device_train_batch_size": 32, "learning_rate": 3e-3, "warmup_steps": 50}
TRAINING = {
    "dataset_name": "number_sets",
    "reward_funcs": ["set_correctness_reward", "think_answer_format_reward"],
    "max_steps": 150,
    "per_device_train_batch_size": 32,
    "num_generations": 8,
    "max_completion_length": MAX_NEW_TOKENS,
    "learning_rate": 3e-4,
}
METHODS: dict[str, dict[str, Any]] = {"grpo": {}, "ears": {}, "vane": {"vane_embedding_model": "policy"}}


class _BarOnly(ProgressCallback):
    def on_log(self, *args: Any, **kwargs: Any) -> None:
        """The logs go to the plot, and would bury the bar."""


def run(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser("trl-shaping quickstart")
    parser.add_argument("--output_dir", "--output-dir", type=Path, default=Path("runs/quickstart"))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--warm_start_only", "--warm-start-only", action="store_true")
    options = parser.parse_args(arguments)
    folder, seed = options.output_dir, options.seed

    print("Warm start", flush=True)
    start = warm_start(folder, seed)
    if options.warm_start_only:
        return
    before = exact_match(start, seed)
    summary, histories = {}, {}
    for number, (method, settings) in enumerate(METHODS.items(), start=1):
        print(f"{method.upper()} ({number} of {len(METHODS)})", flush=True)
        config = {"method": method, "model_name_or_path": str(start), **TRAINING, **settings, "seed": seed}
        histories[method] = _run_command(train, config, folder / method)
        summary[method] = {"before": before, "after": exact_match(folder / method, seed)}

    (folder / "summary.json").write_text(json.dumps(summary, indent=2) + "\n")
    _plot(histories, summary).savefig(folder / "quickstart.png", dpi=120)
    print("\nSampled exact match on the test prompts\nmethod  before   after")
    for method, scores in summary.items():
        print(f"{method:<6}{scores['before']:>8.1%}{scores['after']:>8.1%}")
    print(f"\nThe configs, the models, summary.json and quickstart.png are in {folder}")


def warm_start(folder: Path, seed: int) -> Path:
    transformers.logging.disable_progress_bar()  # those for loading and saving, which take no time here
    save_tiny_model(folder / "untrained", seed)
    rng = random.Random(seed)
    with (folder / "traces.jsonl").open("w", encoding="utf-8") as traces:
        for question in questions("train"):
            item = number_item(question, [verdict and rng.random() >= MISS_RATE for verdict in verdicts(question)])
            row = {
                "prompt": PromptStyle().ask(item.question, item.options),
                "completion": [{"role": "assistant", "content": think_answer(item.reasoning or "", item.answer)}],
            }
            print(json.dumps(row), file=traces)
    config = {"model_name_or_path": str(folder / "untrained"), "dataset_name": traces.name, **WARM_START, "seed": seed}
    _run_command(sft, config, folder / "warm-start")
    return folder / "warm-start"


def exact_match(checkpoint: Path, seed: int) -> float:
    test = load_task("number_sets", "test")[:]
    model = LocalModel(model_name_or_path=str(checkpoint), max_new_tokens=MAX_NEW_TOKENS, seed=seed, batch_size=250)
    requests = [Request("", prompt) for prompt in test["prompt"]]
    by_key = {request.key: completion.text for batch in model.sample(requests) for request, completion in batch}
    texts = [by_key[request.key] for request in requests]
    return set_correctness_reward(test["prompt"], texts, answer=test["answer"]).count(1.0) / len(texts)


def _run_command(command: Any, config: dict[str, Any], output_dir: Path) -> list[dict[str, Any]]:
    """Run `train` or `sft` from a config file, which the user can then edit and run again."""
    path = output_dir.with_suffix(".yaml")
    path.write_text(yaml.safe_dump(config | {"output_dir": str(output_dir)} | COMMON, sort_keys=False))
    trainer = command.build_trainer(["--config", str(path), "--disable_tqdm", "false"])
    if trainer.pop_callback(ProgressCallback):  # a notebook has a bar of another class
        trainer.add_callback(_BarOnly())
    train_and_save(trainer)
    return list(trainer.state.log_history)


def _plot(histories: dict[str, list[dict[str, Any]]], summary: dict[str, dict[str, float]]) -> Figure:
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    curves, bars = figure.subplots(1, 2, width_ratios=(3, 2))
    for method, history in histories.items():
        logs = [log for log in history if "reward" in log]
        curves.plot([log["step"] for log in logs], [log["reward"] for log in logs], label=method.upper())
    curves.set(xlabel="Step", ylabel="Reward before shaping (at most 2)", title="Training")
    curves.legend()
    scores = {"Warm start": summary["grpo"]["before"]} | {name.upper(): s["after"] for name, s in summary.items()}
    colours = ["0.6", *(line.get_color() for line in curves.lines)]
    bars.bar_label(bars.bar(list(scores), [100 * score for score in scores.values()], color=colours), fmt="%.1f")
    bars.set(ylabel="Sampled exact match (%)", ylim=(0, 108), title="Test prompts")
    return figure
