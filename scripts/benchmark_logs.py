"""Time and peak memory of replay, report and diagnose on long rollout logs. See docs/reference/benchmarks.md."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from tqdm.auto import tqdm

GROUPS = 256
GROUP_SIZE = 8
TEXT_BYTES = 4096
COMMANDS = {
    "replay": ["replay", "{run}"],
    "replay --output": ["replay", "{run}", "--output", "{run}/replayed.parquet"],
    "report": ["report", "{run}", "--output", "{run}/report.html"],
    "diagnose": ["diagnose", "{run}"],
}


def write_log(run: Path, steps: int, as_trl: bool) -> None:
    """A log with the columns of a VANE run on maths. Every text differs, so that none is stored only once."""
    from trl_shaping.rollouts.log import FOLDER, guessed_header, write_batch

    rng = np.random.default_rng(0)
    rows = GROUPS * GROUP_SIZE
    words = " ".join(map(str, rng.integers(1000, size=rows * TEXT_BYTES // 3)))
    header = guessed_header(
        {"math_correctness_reward": 1.0},
        group_size=GROUP_SIZE,
        total_steps=steps,
        methods=[{"name": "vane"}],
        top_k=20,
        embedding_model="Qwen/Qwen3-Embedding-0.6B",
        answers_are_maths=True,
    )
    for step in tqdm(range(steps), "Writing the log"):
        answers = rng.integers(3, size=rows)
        vectors = rng.normal(size=(GROUPS, GROUP_SIZE, 16))
        prompts = [f"Problem {number}" for number in rng.permutation(17_000)[:GROUPS].repeat(GROUP_SIZE)]
        reward = (answers == 0).astype(np.float32)
        noise = rng.normal(size=rows).astype(np.float32)
        columns = {
            "step": np.full(rows, step),
            "group": np.arange(rows) // GROUP_SIZE,
            **dict.fromkeys(("prompt", "prompt_key"), prompts),
            "completion": [words[at : at + TEXT_BYTES] for at in rng.choice(len(words) - TEXT_BYTES, rows, False)],
            "answer": answers.astype(str),
            "gold": ["0"] * rows,
            **dict.fromkeys(("rewards/math_correctness_reward", "reward", "correct", "shaped_reward"), reward),
            **dict.fromkeys(("length", "loss_length"), rng.integers(500, 1500, rows)),
            **dict.fromkeys(("answer_id", "answer_key"), answers),
            **dict.fromkeys(("plain_advantage", "advantage"), noise),
            "uncertainty": abs(noise),
            "embedding_products": pa.array(list((vectors @ vectors.transpose(0, 2, 1)).reshape(rows, -1))),
            "trained": np.full(rows, True),
        }
        if as_trl:
            table = {name: columns[name] for name in ("step", "prompt", "completion", "reward")}
            (run / "completions").mkdir(exist_ok=True)
            pq.write_table(pa.table(table), run / f"completions/completions_{step:05d}.parquet")
        else:
            write_batch(run / FOLDER, step, 0, columns, header)


def measured(arguments: list[str]) -> tuple[float, float]:
    """The seconds and the peak resident megabytes of one command in a process of its own, with its imports."""
    start = time.perf_counter()
    with subprocess.Popen([sys.executable, "-m", "trl_shaping", *arguments], stdout=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"trl-shaping {' '.join(arguments)} failed.")
    return time.perf_counter() - start, usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e6 / 1024)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, nargs="+", default=[50, 500])
    parser.add_argument("--as_trl", action="store_true", help="Write stock TRL's completions, and not our log.")
    parser.add_argument("--commands", nargs="+", choices=COMMANDS, default=list(COMMANDS))
    options = parser.parse_args()
    first = dict[str, float]()
    for steps in options.steps:
        with tempfile.TemporaryDirectory() as run:
            # Linux counts a parent's peak memory in its child's, so this process must stay small.
            with ProcessPoolExecutor(1) as writer:
                writer.submit(write_log, Path(run), steps, options.as_trl).result()
            for name in options.commands:
                seconds, peak = measured([argument.format(run=run) for argument in COMMANDS[name]])
                ratio = peak / first.setdefault(name, peak)
                print(f"{steps:5} steps  {name:16} {seconds:6.1f} s  {peak:7,.0f} MB  {ratio:.2f} times", flush=True)


if __name__ == "__main__":
    main()
