"""`trl-shaping warm-start`: a tiny model that has learned a generated task from careless traces."""

import json
import random
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import transformers
import yaml
from transformers import ProgressCallback

from .._names import InputError, require_known, setting
from ..answers.tags import think_answer
from ..tasks.prompts import PromptStyle
from ..tasks.rows import Item
from ..tasks.worked import GENERATED, careless_items, teacher_items
from . import sft
from .parsing import parse
from .running import train_and_save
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
    dataset_name: str = setting("number_sets", f"One of {', '.join(GENERATED)}.")
    max_steps: int = setting(1000, "Steps of 32 traces.")
    seed: int = setting(0, "The seed of the weights, the traces and the training.")
    overwrite_output_dir: bool = setting(False, "Replace a model that is already there.")


class _BarOnly(ProgressCallback):
    def on_log(self, *args: Any, **kwargs: Any) -> None:
        """The logs would bury the bar."""


def run(arguments: Sequence[str]) -> None:
    (args,) = parse("warm-start", arguments, (WarmStartArguments,))
    if not args.output_dir:
        raise InputError("output_dir is not set.")
    require_known("generated task", args.dataset_name, GENERATED)
    folder = Path(args.output_dir)
    if any(folder.glob("warm-start/*.safetensors")) and not args.overwrite_output_dir:
        raise InputError(f"'{folder}' already holds a model. Choose another output_dir, or set overwrite_output_dir.")
    warm_start(folder, args.seed, args.dataset_name, args.max_steps)
    for number in range(1, TEACHERS + 1):
        items = teacher_items(args.dataset_name, random.Random(f"{args.seed} {number}"))
        _write_traces(folder / f"teacher-{number}.jsonl", items)


def warm_start(folder: Path, seed: int, task: str = "number_sets", steps: int = WarmStartArguments.max_steps) -> Path:
    transformers.logging.disable_progress_bar()  # those for loading and saving, which take no time here
    items = careless_items(task, random.Random(seed))
    save_tiny_model(folder / "untrained", seed, task, items)
    _write_traces(folder / "traces.jsonl", items)
    config = {"model_name_or_path": str(folder / "untrained"), "dataset_name": str(folder / "traces.jsonl")}
    run_quietly(sft, config | _SFT | {"max_steps": steps, "seed": seed}, folder / "warm-start")
    return folder / "warm-start"


def run_quietly(command: Any, config: dict[str, Any], output_dir: Path) -> list[dict[str, Any]]:
    """Run `train` or `sft` from a config file, which the user can then edit and run again."""
    path = output_dir.with_suffix(".yaml")
    path.write_text(yaml.safe_dump(config | {"output_dir": str(output_dir)} | ON_A_CPU, sort_keys=False))
    trainer = command.build_trainer(["--config", str(path), "--disable_tqdm", "false"])
    if trainer.pop_callback(ProgressCallback):  # a notebook has a bar of another class
        trainer.add_callback(_BarOnly())
    train_and_save(trainer)
    return list(trainer.state.log_history)


def _write_traces(path: Path, items: Sequence[Item]) -> None:
    with path.open("w", encoding="utf-8") as traces:
        for item in items:
            completion = [{"role": "assistant", "content": think_answer(item.reasoning or "", item.answer)}]
            print(
                json.dumps({"prompt": PromptStyle().ask(item.question, item.options), "completion": completion}),
                file=traces,
            )
