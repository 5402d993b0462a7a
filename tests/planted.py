"""Runs with a trouble planted, and healthy ones. `python -m tests.planted 1 2 3` counts `diagnose`'s errors on them."""

import sys
import tempfile
from collections import Counter
from functools import partial
from pathlib import Path

import pytest
import torch
from datasets import Dataset
from transformers import PrinterCallback
from trl import GRPOConfig, GRPOTrainer
from trl.trainer import grpo_trainer

from trl_shaping import ShapedGRPOConfig
from trl_shaping.analysis import diagnose
from trl_shaping.experiments.suite.starts import QUIET_CPU, ready_start
from trl_shaping.tasks.troubles import SUITE

from . import stand_in_vllm


def rounded(weight, bits):
    step = weight.abs().amax(-1, keepdim=True) / (2 ** (bits - 1) - 1)
    return (weight / step).round() * step


def side_reward(value):
    def side_reward(completions, **kwargs):
        return list(map(value, range(len(completions))))

    return side_reward


# By trouble and case: whether it is planted, the task, and what differs from the study's settings.
_TASKS = ("confident_wrong", "many_right", "needless_length", "unsound_reasoning")
_SHORT = {"max_steps": 6, "per_device_train_batch_size": 32}
CASES = {
    "entropy_collapse": {
        **{task: (False, task, {}) for task in _TASKS},
        "a weak penalty on entropy": (True, "confident_wrong", {"entropy_coef": -0.3}),
        "a penalty on entropy": (True, "confident_wrong", {"entropy_coef": -1.0, "max_steps": 30}),
    },
    "sampler_gap": {
        "bfloat16": (False, "many_right", _SHORT | {"sampler": lambda weight: weight.bfloat16().float()}),
        "8 bits": (False, "many_right", _SHORT | {"sampler": partial(rounded, bits=8)}),
        "4 bits": (True, "many_right", _SHORT | {"sampler": partial(rounded, bits=4)}),
        "weights that never arrive": (True, "many_right", _SHORT | {"sampler": "stale"}),
    },
    "dead_reward": {
        "None for half": (False, "many_right", _SHORT | {"side": lambda i: None if i % 2 else 0.1 * (i % 3)}),
        "seldom differs": (False, "many_right", _SHORT | {"side": lambda i: 0.1 * (i == 5)}),
        "constant": (True, "many_right", _SHORT | {"side": lambda i: 1.0}),
        "nearly always None": (True, "many_right", _SHORT | {"side": lambda i: None if i else 1.0}),
    },
    "cut_off": {"a low limit": (True, "needless_length", {"max_completion_length": 3, "max_steps": 20})},
    "rare_success": {"its task": (True, "rare_success", {"max_steps": 6})},
}


def train(trainer_class, starts, folder, task_name, seed, sampler=None, side=None, **changes):
    """Stock TRL logs its completions, and ours its rollouts."""
    task, is_stock = SUITE[task_name](seed), trainer_class is GRPOTrainer
    policy = str(ready_start(task, starts / f"{task_name}-{seed}") / "policy")

    def correctness_reward(prompts, completions, **kwargs):
        return list(map(task.reward, prompts, completions))

    settings = QUIET_CPU | {"per_device_train_batch_size": 128, "num_generations": 8, "lr_scheduler_type": "constant"}
    settings |= {
        "learning_rate": task.learning_rate,
        "max_steps": task.batches,
        "max_completion_length": task.max_tokens,
    }
    settings |= {"seed": seed, "logging_strategy": "steps", "logging_steps": 1, "use_vllm": bool(sampler)} | changes
    logs = {"log_completions": True} if is_stock else {"log_rollouts": True}
    args = (GRPOConfig if is_stock else ShapedGRPOConfig)(str(folder), **settings, **logs)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(grpo_trainer, "is_rich_available", bool)  # it would print every completion
        if sampler:
            for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"):  # TRL sets them for vLLM
                patch.setenv(name, "0")
                patch.delenv(name)
            stand_in_vllm.install(patch, None)
            load = stand_in_vllm.LLM.load_weights
            changed = (
                (lambda weights: []) if sampler == "stale" else lambda weights: [(n, sampler(w)) for n, w in weights]
            )
            patch.setattr(stand_in_vllm.LLM, "load_weights", lambda engine, weights: load(engine, changed(weights)))
        rewards = [correctness_reward, *([side_reward(side)] if side else [])]
        ours = {} if is_stock else {"answer_extractor": task.answer}
        args.correctness_reward = "correctness_reward"
        trainer = trainer_class(policy, rewards, args, Dataset.from_dict({"prompt": task.train}), **ours)
        trainer.remove_callback(PrinterCallback)
        trainer.train()
    trainer.save_state()
    return diagnose(folder, **({"answer_extractor": task.answer} if is_stock else {}))


if __name__ == "__main__":
    torch.set_num_threads(1)
    outcomes = Counter()
    with tempfile.TemporaryDirectory() as root:
        for seed in map(int, sys.argv[1:]):
            for trouble in ("entropy_collapse", "sampler_gap", "dead_reward"):
                for case, (is_planted, task, changes) in CASES[trouble].items():
                    diagnosis = train(GRPOTrainer, Path(root), Path(root, f"{case}-{seed}"), task, seed, **changes)
                    (finding,) = (finding for finding in diagnosis.findings if finding.name == trouble)
                    print(f"Seed {seed}, {case}: {finding.is_found}. {finding.evidence}", flush=True)
                    outcomes[trouble, "planted" if is_planted else "healthy", finding.is_found] += 1
    for (trouble, kind, is_found), count in sorted(outcomes.items(), key=str):
        print(f"{trouble}: {count} {kind} runs, {'named' if is_found else 'not named'}")
