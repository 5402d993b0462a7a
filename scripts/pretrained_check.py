"""GRPO, EARS, VANE and explore on SmolLM2-135M-Instruct, for docs/results.md.

    python scripts/pretrained_check.py --output_dir runs/pretrained

A prompt asks for an even or an odd number in a range, so it has several right answers. A second call carries on.
"""

import argparse
import json
import random
import re
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from datasets import Dataset
from joblib import Parallel, delayed
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer

from trl_shaping import ShapedGRPOConfig, ShapedGRPOTrainer
from trl_shaping.analysis.scorecards import BASELINE, START, gap_text, paired_table
from trl_shaping.experiments.suite.measuring import held_out_measures
from trl_shaping.experiments.suite.starts import QUIET_CPU
from trl_shaping.tasks.troubles import SuiteTask
from trl_shaping.trainers.speedups.prefill import shared_prefill

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SETTINGS = {"vane": {"embedding_model": "sentence-transformers/all-MiniLM-L6-v2"}}


class NumberInRange(SuiteTask):
    """No range of the 48 test prompts is among the training prompts."""

    max_tokens = 3

    def __init__(self, seed: int) -> None:
        self.seed = seed
        ranges = [(low, low + width) for low in range(10, 88) for width in range(8, 13)]
        random.Random(seed).shuffle(ranges)
        prompts = [f"An {kind} number between {a} and {b} is " for a, b in ranges for kind in ("even", "odd")]
        self.test, self.train = prompts[:48], prompts[48:]

    def answer(self, text: str) -> int | None:
        return int(match[0]) if (match := re.match(r"[0-9]+", text)) else None

    def reward(self, prompt: str, text: str) -> float:
        (low, high), number = map(int, re.findall(r"\d+", prompt)), self.answer(text)
        return float(number is not None and low < number < high and number % 2 == ("odd" in prompt))


def scores_of(method: str, seed: int, options: argparse.Namespace) -> dict[str, Any]:
    file = options.output_dir / f"{method}-{seed}.json"
    if not file.exists():
        torch.set_num_threads(1)
        task, model = NumberInRange(seed), AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
        if method != START:
            train(task, model, method, options)
        with shared_prefill(model):
            file.write_text(json.dumps(held_out_measures(task, model.eval(), AutoTokenizer.from_pretrained(MODEL))))
    return {"method": method, "seed": seed, **json.loads(file.read_text())}


def train(task: NumberInRange, model: Any, method: str, options: argparse.Namespace) -> None:
    def correctness_reward(prompts: list[str], completions: list[str], **kwargs: Any) -> list[float]:
        return list(map(task.reward, prompts, completions))

    settings: dict[str, Any] = QUIET_CPU | {
        "max_steps": options.steps,
        "per_device_train_batch_size": 32,
        "num_generations": 8,
        "max_completion_length": task.max_tokens,
        "learning_rate": options.learning_rate,
        "lr_scheduler_type": "constant",
        "logging_strategy": "steps",
        "seed": task.seed,
    }
    torch.manual_seed(task.seed)  # for the adapter's first weights
    ShapedGRPOTrainer(
        model,
        correctness_reward,
        ShapedGRPOConfig(str(options.output_dir / f"{method}-{task.seed}"), log_rollouts=True, **settings),
        Dataset.from_dict({"prompt": task.train}),
        peft_config=LoraConfig(r=8, lora_alpha=16, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM"),
        methods=[{"name": method, **SETTINGS.get(method, {})}],
        answer_extractor=task.answer,
    ).train()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output_dir", type=Path, default=Path("runs/pretrained"))
    parser.add_argument("--methods", nargs="+", default=[START, BASELINE, "ears", "vane", "explore"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3])
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--learning_rate", type=float, default=1e-3)
    parser.add_argument("--jobs", type=int, default=2)
    options = parser.parse_args()
    options.output_dir.mkdir(parents=True, exist_ok=True)
    runs = [delayed(scores_of)(method, seed, options) for method in options.methods for seed in options.seeds]
    scores = pd.DataFrame(Parallel(options.jobs, verbose=10)(runs))
    for measure in ("accuracy", "distinct"):
        table = paired_table(scores, measure)
        print(pd.DataFrame({measure: table["mean"].round(2), "against GRPO": table.apply(gap_text, axis=1)}))


if __name__ == "__main__":
    main()
