"""Small jobs that store the third release's formats. `python -m tests.release.jobs_c9a159a FOLDER` runs them."""

import contextlib
import shutil
import sys
from pathlib import Path

from tests import episodes, tiny
from trl_shaping import EARSConfig, EARSTrainer, ShapedGRPOConfig, ShapedGRPOTrainer

MODEL = Path(__file__).parent / "057f4c0/stored/model"


def length_reward(completion_ids, **kwargs):
    return [len(ids) / 20 for ids in completion_ids]


def first_reward(completions, **kwargs):
    return [float(number == 0) for number in range(len(completions))]


def agent_trainer():
    """Episodes of several turns from two sources, with a reward for each turn. They are written in advance."""
    settings = {"save_strategy": "steps", "save_steps": 1, "max_steps": 2, "adam_epsilon": 1e-2, "log_rollouts": True}
    settings |= {"source_column": "source", "per_device_train_batch_size": 16, "max_completion_length": 40}
    return ShapedGRPOTrainer(
        "model",
        [episodes.turn_reward, {"name": length_reward, "sources": ["odd"]}],
        ShapedGRPOConfig(**tiny.settings("agent", **settings)),
        episodes.data(8).add_column("source", ["even", "odd"] * 4),
        methods=[{"name": "gigpo", "weight": 2}, {"name": "ears", "sources": ["even"]}],
        rollout_func=episodes.rollout,
    )


def large_group_trainer():
    """One rollout in 32 is right. This release put no limit on EARS's advantage."""
    settings = {"num_generations": 32, "per_device_train_batch_size": 32, "ears_decay": 0, "log_rollouts": True}
    return EARSTrainer("model", first_reward, EARSConfig(**tiny.settings("large", **settings)), tiny.prompts())


def write():
    shutil.copytree(MODEL, "model")
    agent_trainer().train()
    large_group_trainer().train()

    shutil.move("agent/checkpoint-2/model.safetensors", "agent_weights.safetensors")
    for folder in ("model", "agent/checkpoint-2"):
        shutil.rmtree(folder)
    for pattern in ("README.md", "*lock"):
        for file in Path().rglob(pattern):
            file.unlink()


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir()
    with contextlib.chdir(sys.argv[1]):
        write()
