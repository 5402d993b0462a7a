"""The `warm-start` job: a tiny model that has learned a generated task from careless traces."""

import json
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import transformers
from transformers import ProgressCallback

from .._utils.errors import InputError, require_known
from .._utils.files import atomic_write
from .._utils.settings import Config, load_settings, setting
from .._utils.yaml_text import write_config
from ..answers.tags import think_answer
from ..runs.locks import write_lock
from ..tasks.prompts import PromptStyle
from ..tasks.rows import Item
from ..tasks.toy_tasks import Corridor
from ..tasks.worked import GENERATED, careless_items, teacher_items
from .finetuning import build_sft_trainer
from .running import train_and_save
from .suite.starts import save_imitation
from .tiny_model import save_tiny_model

TEACHERS = 4
ON_A_CPU = {
    "use_cpu": True,
    "bf16": False,
    "activation_checkpointing": False,
    "save_strategy": "no",
    "report_to": "none",
    "logging_steps": 10,
    "overwrite_output_dir": True,
}
_SFT = {"per_device_train_batch_size": 32, "learning_rate": 3e-3, "warmup_steps": 50}


@dataclass
class WarmStartArguments:
    output_dir: str | None = setting(None, "The model goes in its folder warm-start.")
    dataset_name: str = setting(
        "number_sets", "A generated task: number_sets, number_sets_hard or sums. Or corridor, for an agent."
    )
    max_steps: int = setting(1000, "Steps of 32 traces.")
    seed: int = setting(0, "The seed of the weights, the traces and the training.")
    overwrite_output_dir: bool = setting(False, "Replace a model that is already there.")


SETTINGS = (WarmStartArguments,)


class _BarOnly(ProgressCallback):
    def on_log(self, *args: object, **kwargs: object) -> None:
        """The logs would bury the bar."""


def warm_start(config: Config = None, **keys: object) -> Path:
    """Make a tiny model to experiment with on a CPU, and return its folder, which is `output_dir/warm-start`.

    `output_dir` also gets four files of correct traces, which can stand in for teachers. With
    `dataset_name="corridor"` there are none, and the model calls the tools `left`, `middle` and `right`.

    Args:
        config: A YAML file, or a mapping of keys.
        **keys: `output_dir`, and optionally `dataset_name` (a generated task), `max_steps`, `seed` and
            `overwrite_output_dir`. They win over the config.
    """
    (args,) = load_settings(SETTINGS, config, keys)
    if not args.output_dir:
        raise InputError("output_dir is not set.")
    require_known("generated task", args.dataset_name, [*GENERATED, Corridor.name])
    folder = Path(args.output_dir)
    if any(folder.glob("warm-start/*.safetensors")) and not args.overwrite_output_dir:
        raise InputError(f"'{folder}' already holds a model. Choose another output_dir, or set overwrite_output_dir.")
    with write_lock(folder):
        if args.dataset_name == Corridor.name:
            task = Corridor(args.seed)
            save_imitation(task, task.first_reply, folder / "warm-start")
            return folder / "warm-start"
        return train_tiny_model(folder, args.seed, args.dataset_name, args.max_steps)


def train_tiny_model(
    folder: Path, seed: int, task: str = "number_sets", steps: int = WarmStartArguments.max_steps
) -> Path:
    # Loading and saving a tiny model take no time.
    transformers.logging.disable_progress_bar()
    items = careless_items(task, random.Random(seed))
    save_tiny_model(folder / "untrained", seed, task, items)
    _write_traces(folder / "traces.jsonl", items)
    for number in range(1, TEACHERS + 1):
        _write_traces(folder / f"teacher-{number}.jsonl", teacher_items(task, random.Random(f"{seed} {number}")))
    config = {"model_name_or_path": str(folder / "untrained"), "dataset_name": str(folder / "traces.jsonl")}
    run_quietly(build_sft_trainer, config | _SFT | {"max_steps": steps, "seed": seed}, folder / "warm-start")
    return folder / "warm-start"


def run_quietly(build: Callable[..., Any], config: dict[str, Any], output_dir: Path) -> list[dict[str, Any]]:
    """Trains with only a progress bar, and leaves a config file that the user can edit and run again."""
    path = output_dir.with_suffix(".yaml")
    write_config(path, config | {"output_dir": str(output_dir)} | ON_A_CPU)
    trainer = build(path, disable_tqdm=False)
    # A notebook has a bar of another class.
    if trainer.pop_callback(ProgressCallback):
        trainer.add_callback(_BarOnly())
    train_and_save(trainer)
    return list(trainer.state.log_history)


def _write_traces(path: Path, items: Sequence[Item]) -> None:
    with atomic_write(path) as unfinished, unfinished.open("w", encoding="utf-8") as traces:
        for item in items:
            completion = [{"role": "assistant", "content": think_answer(item.reasoning or "", item.answer)}]
            prompt = PromptStyle().ask(item.question, item.options)
            print(json.dumps({"prompt": prompt, "completion": completion}), file=traces)
