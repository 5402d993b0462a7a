"""Rollout logs with chosen numbers, in groups of four."""

import pyarrow as pa

from trl_shaping.rollouts.log import guessed_header, write_batch


def write_log(folder, steps, rewards, texts=None, name="set_correctness_reward", metrics=None, notes=None, **more):
    """`more` are more columns, or take the place of the usual ones. A function is called with the step."""
    count = len(rewards)
    for step in range(steps):
        columns = {
            "step": [step] * count,
            "group": [row // 4 for row in range(count)],
            "completion": texts() if texts else ["c"] * count,
            **dict.fromkeys(("prompt", "answer", "gold"), ("p",) * count),
            **dict.fromkeys((f"rewards/{name}", "reward", "shaped_reward", "plain_advantage", "advantage"), rewards),
            "length": [step] * count,
            "uncertainty": pa.nulls(count, pa.float32()),
            "trained": [True] * count,
        } | {key: values(step) if callable(values) else values for key, values in more.items()}
        header = guessed_header(weights_in(columns), group_size=4, metrics=metrics or {}, **notes or {})
        write_batch(folder / "rollouts", step, 0, columns, header)
    return folder


def weights_in(columns):
    return {name.removeprefix("rewards/"): 1.0 for name in columns if name.startswith("rewards/")}
