"""Stock GRPOTrainer against ours, interleaved in one run. See docs/reference/benchmarks.md."""

import argparse
import json
import logging
import operator
import os
import platform
import re
import statistics
import tempfile
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from random import Random
from typing import Any, NamedTuple

import torch
import transformers
from datasets import Dataset
from timing import PHASES, Measure, timing_phases
from tokenizers import Tokenizer, models, pre_tokenizers
from tqdm.auto import tqdm
from transformers import (
    AutoTokenizer,
    GenerationConfig,
    MistralConfig,
    MistralForCausalLM,
    PrinterCallback,
    Qwen2Config,
)
from trl import GRPOConfig, GRPOTrainer

from trl_shaping import EARSConfig, EARSTrainer, ShapedGRPOTrainer, VANEConfig, VANETrainer
from trl_shaping._utils.ranks import rank
from trl_shaping.experiments import warm_start
from trl_shaping.experiments.self_check.check_model import save_check_model
from trl_shaping.experiments.self_check.fixed_rollouts import GROUP_SIZE, FixedRollouts, Group, fixed_reward, log_normal
from trl_shaping.experiments.self_check.speed import random_model
from trl_shaping.experiments.tiny_model import vocabulary_of, wrapped_tokenizer
from trl_shaping.rewards import math_correctness_reward, set_correctness_reward, think_answer_format_reward
from trl_shaping.tasks import load_task

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
CHOICE_REWARDS = [set_correctness_reward, think_answer_format_reward]


def arbitrary_reward(completion_ids: list[list[int]], **kwargs: Any) -> list[float]:
    """An untrained model's real rewards are all equal, which would leave nothing to shape and everything to skip."""
    return [zlib.crc32(json.dumps(ids).encode()) / 2**32 for ids in completion_ids]


class Arm(NamedTuple):
    against: str
    trainer: Any
    config: Any
    settings: dict[str, Any]


KL = {"beta": 0.04}
# With no decay, every step takes the entropy.
EARS = KL | {"ears_decay": 0}
OFF = {"skip_zero_advantage": False, "share_prompts": False}
ARMS = {
    "stock": Arm("stock", GRPOTrainer, GRPOConfig, {}),
    "stock again": Arm("stock", GRPOTrainer, GRPOConfig, {}),
    "stock, continuous": Arm("stock", GRPOTrainer, GRPOConfig, {"use_transformers_continuous_batching": True}),
    "default": Arm("stock", ShapedGRPOTrainer, GRPOConfig, {}),
    "stock, KL": Arm("stock, KL", GRPOTrainer, GRPOConfig, KL),
    "default, KL": Arm("stock, KL", ShapedGRPOTrainer, GRPOConfig, KL),
    "EARS, KL": Arm("stock, KL", EARSTrainer, EARSConfig, EARS),
    "EARS, KL, off": Arm("stock, KL", EARSTrainer, EARSConfig, EARS | OFF),
    "VANE, MiniLM": Arm("stock", VANETrainer, VANEConfig, {"vane_embedding_model": MINILM}),
    "VANE, policy": Arm("stock", VANETrainer, VANEConfig, {"vane_embedding_model": "policy"}),
}
PLAIN = ("stock", "stock again", "default")


class Sampled(NamedTuple):
    """Whole steps, with generation."""

    task: str
    rewards: list[Any]
    rollouts: int
    new_tokens: int
    # Each round takes this many steps.
    steps: int
    arms: Sequence[str] = (*PLAIN, "stock, KL", "EARS, KL", "EARS, KL, off", "VANE, MiniLM", "VANE, policy")


class Fixed(NamedTuple):
    """Updates in micro-batches of 4. `lengths` has `log_normal`'s arguments, or None for real ones.

    Two layers make one update a round. A `qwen` of real size makes four, each on new lengths, and the first is dropped.
    """

    lengths: dict[str, Any] | None
    window: int | None = None
    arms: Sequence[str] = PLAIN
    qwen: str | None = None


class Generated(NamedTuple):
    """Whole steps of two random layers, in which `end_tokens` of the 1,024 tokens end a rollout."""

    end_tokens: int
    cap: int
    half_equal: bool = False
    arms: Sequence[str] = (*PLAIN, "stock, continuous")


# These are the sizes of the Qwen2.5 models.
QWEN_SIZES = {
    "1.5b": {"hidden_size": 1536, "intermediate_size": 8960, "num_attention_heads": 12, "num_key_value_heads": 2}
    | {"vocab_size": 151936, "tie_word_embeddings": True},
    "7b": {"hidden_size": 3584, "intermediate_size": 18944, "num_attention_heads": 28, "num_key_value_heads": 4}
    | {"vocab_size": 152064},
}
QWEN_LENGTHS = {
    "long": {"groups": 4, "prompt": 128, "median": 1500, "cap": 4096},
    "short": {"groups": 8, "prompt": 128, "median": 100, "cap": 256},
    "long-prompts": {"groups": 4, "prompt": 4096, "median": 100, "cap": 256},
}
TAIL = {"groups": 16, "prompt": 128, "median": 300, "cap": 1024}
SHAPES: dict[str, Sampled | Generated | Fixed] = {
    "generated": Generated(end_tokens=8, cap=448, half_equal=True),
    "generated-live": Generated(end_tokens=8, cap=448),
    "generated-full": Generated(end_tokens=0, cap=96),
    "tail": Fixed(TAIL, arms=(*PLAIN, "stock, KL", "default, KL")),
    "tail-window": Fixed(TAIL, window=256),
    "long": Fixed({"groups": 2, "prompt": 128, "median": 1500, "cap": 4096}),
    "long-prompts": Fixed({"groups": 2, "prompt": 1024, "median": 32, "cap": 128}),
    "real": Fixed(None),
    **{
        f"full-{cap}": Fixed({"groups": 1, "prompt": 128, "median": 10**6, "cap": cap, "half_equal": False})
        for cap in (1024, 2048, 4096)
    },
    "mctaco": Sampled("mctaco", [*CHOICE_REWARDS, arbitrary_reward], 8, 32, 1),
    "maths": Sampled("dapo_math", [math_correctness_reward, arbitrary_reward], 8, 256, 1, PLAIN),
    "tiny": Sampled("number_sets", CHOICE_REWARDS, 256, 28, 3),
}
GPU_SHAPES = {f"{size}-{name}": Fixed(QWEN_LENGTHS[name], qwen=size) for size in QWEN_SIZES for name in QWEN_LENGTHS}
SHAPES |= GPU_SHAPES
Steps = list[dict[str, float]]


def measure(arm: Arm, settings: dict[str, Any], model: Any, **inputs: Any) -> Steps:
    """A new trainer's steps, for a model's name or config. The learning rate is 0, so all arms sample alike."""
    on_cpu = not torch.accelerator.is_available()
    shared = {"learning_rate": 0.0, "num_generations": GROUP_SIZE, "model_init_kwargs": {"dtype": "float32"}}
    shared |= {"use_cpu": on_cpu, "bf16": not on_cpu, "save_strategy": "no", "report_to": "none", "disable_tqdm": True}
    with tempfile.TemporaryDirectory() as folder, timing_phases() as watch:
        args = arm.config(folder, **shared | arm.settings | settings)
        steps = Measure(watch)
        model = model if isinstance(model, str) else random_model(model, args)
        trainer = arm.trainer(model, args=args, callbacks=[steps], **inputs)
        trainer.remove_callback(PrinterCallback)
        trainer.train()
        trainer.accelerator.free_memory()
    return steps.steps


def sampled_rounds(shape: Sampled, options: Any, folder: Path) -> Callable[[Arm, int], Steps]:
    is_tiny = shape.task == "number_sets"
    inputs = {
        "model": str(warm_start(output_dir=folder)) if is_tiny else options.model,
        "train_dataset": load_task(shape.task, "train", None if is_tiny else options.dataset_path),
        "reward_funcs": shape.rewards,
    }
    sizes = {"per_device_train_batch_size": shape.rollouts, "max_completion_length": shape.new_tokens}
    # This first run is not timed, because it pays for the imports.
    measure(ARMS["VANE, MiniLM"], sizes | {"max_steps": 1, "max_completion_length": 4}, **inputs)
    # This starts the maths grader's process, so that no timed step waits for it.
    math_correctness_reward(["q"], ["Answer: x+x"], answer=["2x"])
    return lambda arm, seed: measure(arm, sizes | {"max_steps": shape.steps, "seed": seed}, **inputs)


def generated_rounds(shape: Generated, options: Any, folder: Path) -> Callable[[Arm, int], Steps]:
    """A step has 64 rollouts."""
    words = Tokenizer(models.WordLevel(vocabulary_of(map(str, range(1022))), "<pad>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    wrapped_tokenizer(words).save_pretrained(folder)
    model = save_two_layers(folder, options.width, None)
    ends = list(range(1, 1 + shape.end_tokens))
    GenerationConfig(eos_token_id=ends or 1).save_pretrained(folder)
    random = Random(0)
    prompts = [" ".join(str(random.randrange(100, 1000)) for _ in range(random.randrange(32, 96))) for _ in range(64)]
    sampled: dict[int, Any] = {}

    def one_round(arm: Arm, seed: int, cap: int = shape.cap) -> Steps:
        def reward(completion_ids: list[list[int]], **kwargs: Any) -> list[float]:
            # Continuous batching draws other random numbers, so its rollouts cannot be compared.
            if not arm.settings:
                same = sum(map(operator.eq, sampled.setdefault(seed, completion_ids), completion_ids))
                tqdm.write(f"Seed {seed}: {same} of 64 rollouts are those of the round's first arm.")
            rewards = arbitrary_reward(completion_ids)
            return [0 if shape.half_equal and row // GROUP_SIZE % 2 else value for row, value in enumerate(rewards)]

        settings: dict[str, Any] = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 16}
        settings |= {"max_steps": 1, "seed": seed}
        settings |= {"max_completion_length": cap, "generation_kwargs": {} if ends else {"suppress_tokens": [1]}}
        return measure(arm, settings, model, reward_funcs=reward, train_dataset=Dataset.from_dict({"prompt": prompts}))

    # This first run is not timed, because it pays for the imports.
    one_round(ARMS["default"], seed=options.rounds, cap=2)
    return one_round


def real_groups(responses: Path, tokenizer: str) -> list[Group]:
    """From Qwen2.5-Math's math_cot_100.jsonl, with its published labels."""
    encode = AutoTokenizer.from_pretrained(tokenizer).encode
    rows = map(json.loads, responses.read_text(encoding="utf-8").splitlines())
    return [
        Group(len(encode(row["system"] + row["query"])), [len(encode(text)) for text in row["response"]], row["score"])
        for row in rows
    ]


def save_two_layers(folder: Path, width: int, window: int | None) -> str:
    """At a width of 576, these are two of SmolLM2-135M's layers."""
    sizes = {"hidden_size": width, "intermediate_size": width * 8 // 3, "num_hidden_layers": 2, "vocab_size": 1024}
    heads = {"num_attention_heads": width // 64, "num_key_value_heads": width // 192}
    torch.manual_seed(0)
    MistralForCausalLM(MistralConfig(**sizes, **heads, eos_token_id=1, sliding_window=window)).save_pretrained(folder)
    return str(folder)


def fixed_rounds(shape: Fixed, options: Any, folder: Path) -> Callable[[Arm, int], Steps]:
    # Only the model's tokenizer is needed.
    save_check_model(folder)
    inputs = {"reward_funcs": fixed_reward, "processing_class": AutoTokenizer.from_pretrained(folder)}
    real = [] if shape.lengths else real_groups(options.responses, options.model)
    # With SGD, a 7B model fits on one GPU.
    if shape.qwen:
        model = Qwen2Config(num_hidden_layers=28, eos_token_id=1, **QWEN_SIZES[shape.qwen])
        settings = {"optim": "sgd", "shuffle_dataset": False, "model_init_kwargs": None}
        count = 4
    else:
        model = save_two_layers(folder, options.width, shape.window)
        settings = {}
        count = 1

    def steps_on(batches: list[list[Group]], arm: Arm, seed: int) -> Steps:
        rollouts = FixedRollouts([group for batch in batches for group in batch])
        accumulation = len(batches[0]) * GROUP_SIZE // 4 // int(os.environ.get("WORLD_SIZE", 1))
        sizes = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": accumulation}
        sizes |= {"max_steps": len(batches), "seed": seed}
        steps = measure(arm, settings | sizes, model, train_dataset=rollouts.dataset(), rollout_func=rollouts, **inputs)
        distinct = [FixedRollouts(batch).distinct_tokens(are_all_live="beta" in arm.settings) for batch in batches]
        return [step | {"distinct": tokens} for step, tokens in zip(steps, distinct, strict=True)][len(steps) > 1 :]

    def one_round(arm: Arm, seed: int) -> Steps:
        if not shape.lengths:
            return steps_on([real[seed :: options.rounds]], arm, seed)
        return steps_on([log_normal(seed * count + step, **shape.lengths) for step in range(count)], arm, seed)

    # This first run is not timed, because it pays for the imports.
    steps_on([log_normal(0, groups=4, prompt=8, median=8, cap=8)], ARMS["default"], 0)
    return one_round


def table(steps: dict[str, Steps]) -> str:
    columns = ["Arm", "Step (s)", "Times as fast (range)", "Memory ratio", "Growth (MB)", "Tokens over distinct"]
    columns += ["Busiest rank", *PHASES]
    lines = [columns, ["---"] * len(columns)]
    for name, timings in steps.items():
        pairs = list(zip(timings, steps[ARMS[name].against], strict=True))
        speeds = [stock["step"] / ours["step"] for ours, stock in pairs]
        median = {key: statistics.median(step.get(key, 0) for step in timings) for key in ("step", "growth", *PHASES)}
        distinct = sum(step.get("distinct", 0) for step in timings)
        lines.append(
            [
                name,
                f"{median['step']:.2f}",
                f"{statistics.median(speeds):.2f} ({min(speeds):.2f} to {max(speeds):.2f})",
                f"{statistics.median(ours['memory'] / stock['memory'] for ours, stock in pairs):.2f}",
                f"{median['growth'] / 1e6:.0f}",
                f"{sum(step['tokens'] for step in timings) / distinct:.2f}" if distinct else "",
                f"{max(step['busiest'] for step in timings):.2f}",
                *(f"{median[phase]:.3f}" for phase in PHASES),
            ]
        )
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def main() -> None:
    has_gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--shapes", nargs="+", choices=SHAPES, default=[s for s in SHAPES if has_gpu or s not in GPU_SHAPES]
    )
    parser.add_argument("--arms", default="", help="a regular expression for the arms to run, with their stock arms")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="for mctaco and maths")
    parser.add_argument("--width", type=int, default=576, help="of the model for fixed rollouts, a multiple of 192")
    parser.add_argument("--dataset_path", help="a folder with local copies of mctaco and dapo_math")
    parser.add_argument("--responses", type=Path, help="Qwen2.5-Math's math_cot_100.jsonl, for the shape real")
    parser.add_argument("--output", type=Path, help="a JSON file for every step's figures")
    options = parser.parse_args()
    if "real" in options.shapes and not options.responses:
        print("The shape real is left out, because it needs --responses.")
        options.shapes.remove("real")
    os.environ["TRL_EXPERIMENTAL_SILENCE"] = "1"
    transformers.logging.disable_progress_bar()
    # The trainer would say in every round that KL rules out skipping.
    logging.getLogger("trl_shaping.trainers").setLevel(logging.ERROR)
    device = torch.cuda.get_device_name() if has_gpu else f"{os.cpu_count()} {platform.machine()} cores"

    results = {}
    for name in options.shapes:
        shape = SHAPES[name]
        wanted = {arm for arm in shape.arms if re.search(options.arms, arm)}
        arms = [arm for arm in ARMS if arm in wanted | {ARMS[chosen].against for chosen in wanted}]
        results[name] = steps = {arm: Steps() for arm in arms}
        with tempfile.TemporaryDirectory() as folder:
            prepare: Any = {Fixed: fixed_rounds, Sampled: sampled_rounds, Generated: generated_rounds}[type(shape)]
            one_round = prepare(shape, options, Path(folder))
            turns = [(seed, arm) for seed in range(options.rounds) for arm in Random(seed).sample(arms, len(arms))]
            for seed, arm in tqdm(turns, name, unit="run", disable=rank() != 0):
                steps[arm] += one_round(ARMS[arm], seed)
        if rank() == 0 and arms:
            print(f"\n{name}, on {device}. Phases are median seconds.\n\n{table(steps)}", flush=True)
        if rank() == 0 and options.output:
            options.output.write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
