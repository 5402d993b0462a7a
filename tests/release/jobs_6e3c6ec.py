"""Small jobs that store the second release's formats. `python -m tests.release.jobs_6e3c6ec FOLDER` runs them."""

import contextlib
import shutil
import sys
from pathlib import Path

from tests import tiny
from trl_shaping import ShapedGRPOConfig, ShapedGRPOTrainer
from trl_shaping.experiments import scorecard

MODEL = Path(__file__).parent / "057f4c0/stored/model"
SCORECARD = {"method": ["explore"], "tasks": ["many_right"], "seeds": [1], "output_dir": "scorecard", "jobs": 1}


def vowel_reward(prompts, completions, **kwargs):
    """0 for every rollout of a prompt that ends in 0, so that dynamic sampling drops its group."""
    return [float(text[0] in "aei" and prompt[-2] != "0") for prompt, text in zip(prompts, completions, strict=True)]


def scripted_trainer():
    """A method with state, dynamic sampling and a synced reference model, on rollouts that are written in advance."""
    settings = {"save_strategy": "steps", "save_steps": 1, "max_steps": 2, "adam_epsilon": 1e-2, "log_rollouts": True}
    settings |= {"dynamic_sampling": True, "beta": 0.1, "sync_ref_model": True, "ref_model_sync_steps": 1}
    return ShapedGRPOTrainer(
        "model",
        vowel_reward,
        ShapedGRPOConfig(**tiny.settings("scripted", **settings)),
        tiny.prompts(2),
        methods=["count_bonus"],
        answer_extractor=tiny.parity_answer,
        rollout_func=tiny.scripted(["ab", "c", "def", "gh", "ijkl"]),
    )


def write():
    shutil.copytree(MODEL, "model")
    scripted_trainer().train()
    scorecard(**SCORECARD)

    shutil.move("scripted/checkpoint-2/model.safetensors", "scripted_weights.safetensors")
    shutil.move("scripted/checkpoint-2/shaping_state.json", "scripted_state.json")
    for folder in ("model", "scripted/checkpoint-2", "scorecard/many_right"):
        shutil.rmtree(folder)
    for pattern in ("README.md", "*.png", "*lock"):
        for file in Path().rglob(pattern):
            file.unlink()


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir()
    with contextlib.chdir(sys.argv[1]):
        write()
