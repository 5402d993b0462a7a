"""GRPO, EARS, VANE and explore on SmolLM2-135M-Instruct, for docs/results.md.

    python scripts/pretrained_check.py --output_dir runs/pretrained

A prompt asks for an even or an odd number in a range, so it has several right answers. A second call carries on.

The defaults were fixed with GRPO alone, on seeds 101 to 104. At a learning rate of 1e-3 it ended at 48% to 55%, and
at 2e-3 at 49% to 82%, so the lower rate was taken for its variance. Each method runs once, at its default settings.
"""

import argparse
import gc
import json
import random
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from datasets import Dataset
from joblib import Parallel, delayed
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer, PrinterCallback

from trl_shaping import ShapedGRPOConfig, ShapedGRPOTrainer
from trl_shaping.analysis.scorecards import BASELINE, START, gap_text, paired_table
from trl_shaping.experiments.suite.starts import QUIET_CPU

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SETTINGS = {"vane": {"embedding_model": "sentence-transformers/all-MiniLM-L6-v2"}}
GROUP_SIZE = 8
SAMPLES = 16
TEST_PROMPTS = 96
Rows = list[dict[str, Any]]


def splits(seed: int) -> tuple[Rows, Rows]:
    """The test and the training prompts, which share no range. The model writes a number as a token for each digit."""
    ranges = [(low, low + width) for low in range(10, 88) for width in range(8, 13)]
    random.Random(seed).shuffle(ranges)
    rows = [
        {
            "prompt": f"An {kind} number between {low} and {high} is ",
            "right": [str(number) for number in range(low + 1, high) if number % 2 == remainder],
        }
        for low, high in ranges
        for remainder, kind in enumerate(("even", "odd"))
    ]
    return rows[:TEST_PROMPTS], rows[TEST_PROMPTS:]


def correctness_reward(completions: list[str], right: list[list[str]], **kwargs: Any) -> list[float]:
    return [float(text in answers) for text, answers in zip(completions, right, strict=True)]


@torch.no_grad()
def expected_scores(model: Any, test: Rows) -> dict[str, float]:
    """What sampling at temperature 1 gives on average, from the chance of each right answer. So it adds no noise."""
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    answers = [(number, row["prompt"] + answer) for number, row in enumerate(test) for answer in row["right"]]
    ids = tokenizer([text for _, text in answers], return_tensors="pt")["input_ids"]
    beginnings, place = ids[:, :-1].unique(dim=0, return_inverse=True)
    logps = model(beginnings, logits_to_keep=2, use_cache=False).logits.log_softmax(-1)
    chances = (logps[place, 0, ids[:, -2]] + logps[place, 1, ids[:, -1]]).exp()
    seen = 1 - (1 - chances) ** SAMPLES
    return {"accuracy": 100 * chances.sum().item() / len(test), "distinct": seen.sum().item() / len(test)}


def scores_of(method: str, seed: int, options: argparse.Namespace) -> dict[str, Any]:
    file = options.output_dir / f"{method}-{seed}.json"
    if not file.exists():
        torch.set_num_threads(1)
        (test, rows) = splits(seed)
        model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
        if method != START:
            train(model, rows, method, seed, options)
        file.write_text(json.dumps(expected_scores(model.eval(), test)))
        gc.collect()
    return {"method": method, "seed": seed, **json.loads(file.read_text())}


def train(model: Any, rows: Rows, method: str, seed: int, options: argparse.Namespace) -> None:
    settings: dict[str, Any] = QUIET_CPU | {
        "max_steps": options.steps,
        "per_device_train_batch_size": options.prompts * GROUP_SIZE,
        "num_generations": GROUP_SIZE,
        "max_completion_length": 2,
        "learning_rate": options.learning_rate,
        "lr_scheduler_type": "linear",
        "seed": seed,
    }
    # The seed decides the adapter's first weights.
    torch.manual_seed(seed)
    trainer = ShapedGRPOTrainer(
        model,
        correctness_reward,
        ShapedGRPOConfig(str(options.output_dir / f"{method}-{seed}"), log_rollouts=True, **settings),
        Dataset.from_list(rows),
        peft_config=LoraConfig(r=8, lora_alpha=16, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM"),
        methods=[{"name": method, **SETTINGS.get(method, {})}],
        answer_extractor=lambda text: text if text.isdecimal() else None,
    )
    trainer.remove_callback(PrinterCallback)
    trainer.train()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output_dir", type=Path, default=Path("runs/pretrained"))
    parser.add_argument("--methods", nargs="+", default=[START, BASELINE, "ears", "vane", "explore"])
    parser.add_argument("--seeds", nargs="+", type=int, default=list(range(41, 53)))
    parser.add_argument("--steps", type=int, default=24)
    parser.add_argument("--prompts", type=int, default=8, help="How many a step.")
    parser.add_argument("--learning_rate", type=float, default=1e-3)
    parser.add_argument("--jobs", type=int, default=2)
    options = parser.parse_args()
    options.output_dir.mkdir(parents=True, exist_ok=True)
    runs = [delayed(scores_of)(method, seed, options) for seed in options.seeds for method in options.methods]
    scores = pd.DataFrame(Parallel(options.jobs, verbose=10)(runs))
    scores.to_csv(options.output_dir / "scores.csv", index=False, float_format="%.3f")
    for measure in ("accuracy", "distinct"):
        table = paired_table(scores, measure)
        print(pd.DataFrame({measure: table["mean"].round(2), "against GRPO": table.apply(gap_text, axis=1)}))


if __name__ == "__main__":
    main()
