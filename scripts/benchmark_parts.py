"""The shaping of a large batch, classing answers, and maths grading against TRL's. See docs/reference/benchmarks.md."""

import argparse
import json
import random
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import LlamaConfig, LlamaForCausalLM
from trl.rewards import accuracy_reward

from trl_shaping.answers.identity import MathAnswer, answer_ids
from trl_shaping.methods import Groups, Turn
from trl_shaping.methods.engine.metrics import answer_spread, log_changes, log_reward_shaping
from trl_shaping.methods.engine.pipeline import shape
from trl_shaping.methods.engine.stack import MethodStack
from trl_shaping.methods.registry import method_entry
from trl_shaping.rewards import math_correctness_reward
from trl_shaping.rollouts.turns import turn_fields

# This is the size of the default embedder's vectors.
EMBEDDING_SIZE = 1024
TEXT_LENGTH = 4000
METHODS = [
    *("ears", "vane", "maxrl", "pass_at_k", "weighted_reinforce", "ngrpo", "unlikeliness", "repeat_penalty"),
    *("count_bonus", "length_penalty", "zvp", "{name: pods, keep: 4}", "majority_vote", "live_tokens"),
]


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def shaping(methods: list[Any], rollouts: int) -> Callable[[], None]:
    """The methods with their checks and metrics, on groups of 8 with prompts that all differ."""
    size = (rollouts // 8, 8)
    stack = MethodStack(list(map(method_entry, methods)))
    correct = torch.randint(2, size).float()
    answers = torch.randint(4, size)
    groups = Groups(
        rewards=correct,
        correct=correct,
        uncertainty=torch.rand(size),
        logprobs=-torch.rand(size),
        answer_ids=answers,
        answer_keys=answers,
        lengths=torch.randint(1, 1000, size),
        embeddings=torch.randn(*size, EMBEDDING_SIZE) if "embeddings" in stack.needs else None,
        texts=[[f"{group} {i} ".ljust(TEXT_LENGTH) for i in range(8)] for group in range(size[0])],
        prompt_keys=list(map(str, range(size[0]))),
    )

    def work() -> None:
        shaped = stack.run(groups)
        log_reward_shaping(groups, shaped.rewards)
        log_changes(groups, shaped.advantages)
        answer_spread(groups, shaped.advantages)

    return work


def turn_shaping(episodes: int = 2048, turns: int = 30) -> None:
    """`gigpo`, against the least that a step costs: a tiny model's update on those episodes."""
    draw = random.Random(0)
    # A turn and its observation have this many tokens together.
    tokens = 16
    played = [[Turn(f"room {draw.randrange(20)} " * 20, "go", 4) for _ in range(turns)] for _ in range(episodes)]
    rewards = [[draw.random() for _ in episode] for episode in played]
    totals = torch.tensor(rewards).sum(1).view(-1, 8)
    stack = MethodStack([method_entry("gigpo")])
    groups = partial(Groups, rewards=totals, answer_ids=torch.randint(4, totals.shape))
    shaping = statistics.median(
        seconds(lambda: shape(stack, groups(**turn_fields(played, rewards, 8)))) for _ in range(5)
    )
    sizes = {"hidden_size": 64, "intermediate_size": 192, "num_hidden_layers": 2, "num_attention_heads": 4}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=128, **sizes))
    ids = torch.randint(128, (32, turns * tokens))
    update = seconds(lambda: [model(ids, labels=ids).loss.backward() for _ in range(episodes // len(ids))])
    print(f"gigpo on {episodes:,} episodes: {shaping:.2f} s, or {shaping / update:.1%} of {update:.1f} s")


def grading(file: Path) -> None:
    """Each grades once, since both cache what they parse."""
    rows = [json.loads(line) for line in file.read_text(encoding="utf-8").splitlines()]
    golds = [row["answer"] for row in rows for _ in row["code"]]
    texts = [[{"role": "assistant", "content": text}] for row in rows for text in row["code"]]
    other = [[{"role": "assistant", "content": r"\boxed{y+y}"}]]
    start = seconds(lambda: math_correctness_reward(None, other, answer=["2y"]))
    accuracy_reward(other, ["$2y$"])
    ours = seconds(lambda: math_correctness_reward(None, texts, answer=golds))
    stock = seconds(lambda: accuracy_reward(texts, golds))
    print(f"Grading {len(texts)}: ours {ours:.2f} s, accuracy_reward {stock:.2f} s, ratio {ours / stock:.2f}")
    print(f"Our grader's process took {start:.2f} s to start, once")


def classing() -> None:
    """Lines that all differ. Each size gets its own, since the grader caches what it parses."""
    # This starts the grader's process, so that no timed call waits for it.
    answer_ids([MathAnswer("x+y=1"), MathAnswer("x-y=1")])
    times = []
    for first, size in ((1000, 64), (2000, 256)):
        lines = [MathAnswer(f"{n % 7 + 2}x+{n}y={n % 5 + 1}") for n in range(first, first + size)]
        times.append(seconds(partial(answer_ids, lines)))
    print(f"Classing 64 equations: {times[0]:.2f} s. 256: {times[1]:.2f} s, ratio {times[1] / times[0]:.1f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--responses", type=Path, help="Qwen2.5-Math's math_cot_100.jsonl")
    options = parser.parse_args()
    torch.manual_seed(0)
    for methods in [["vane", "ears"], *([method] for method in METHODS)]:
        sizes = [shaping(methods, rollouts) for rollouts in (2048, 20480)]
        rounds = [list(map(seconds, sizes)) for _ in range(21)]
        small, large = (1000 * statistics.median(times) for times in zip(*rounds, strict=True))
        print(f"{methods} on 2,048 rollouts: {small:.1f} ms. 20,480: {large:.1f} ms, ratio {large / small:.1f}")
    if options.responses:
        grading(options.responses)
    classing()
    turn_shaping()


if __name__ == "__main__":
    main()
