"""A trainer_state.json with chosen curves."""

import json
import random


def write_state(folder, count=40, seed=0, noise=0.01, state=None, **curves):
    """A healthy run with a log every ten steps. Each of `curves` is a function of the share of the run, or None."""
    rng = random.Random(seed)
    curves = {
        "reward": lambda at: 0.3 + 0.4 * at,
        "reward_std": lambda at: 0.45,
        "loss": lambda at: 0.1,
        "grad_norm": lambda at: 0.5,
        "kl": lambda at: 0.01 + 0.05 * at,
        "entropy": lambda at: 1 - 0.3 * at,
        "learning_rate": lambda at: 1e-5 * (1 - at),
        "frac_reward_zero_std": lambda at: 0.2,
    } | curves
    logs = []
    for number in range(count):
        log = {"step": 10 * (number + 1)}
        for name, curve in curves.items():
            if curve and (value := curve(number / (count - 1))) != "absent":
                is_noisy = value and "reward" in name and "std" not in name
                log[name] = value + rng.gauss(0, noise) if is_noisy else value
        parts = [value or 0 for name, value in log.items() if name.startswith("rewards/") and name.endswith("/mean")]
        logs.append(log | ({"reward": sum(parts)} if parts and not curves["reward"] else {}))
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "trainer_state.json").write_text(json.dumps({"log_history": logs, "save_steps": 50} | (state or {})))
    return folder / "trainer_state.json"


def rewards(**curves):
    """Curves for these rewards, whose sum is then the total."""
    return {"reward": None} | {f"rewards/{name}/mean": curve for name, curve in curves.items()}
