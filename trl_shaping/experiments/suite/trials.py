"""One run of the suite: a candidate trains on one instance of a task, until it has sampled its rollouts."""

import os
import warnings
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from datasets import Dataset
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    PrinterCallback,
    TrainerCallback,
    TrainerControl,
    TrainerState,
    TrainingArguments,
)

from ..._utils.settings import build_settings
from ...methods.engine.stack import adjusted_settings
from ...rewards import GatedProcessReward
from ...tasks.prompts import question_of
from ...tasks.toy_tasks import Corridor, SuiteTask, UnsoundReasoning
from ...trainers import ShapedGRPOConfig, ShapedGRPOTrainer
from ...trainers.checks.settings import check_settings
from ...trainers.plan import plan_shaping
from .candidates import Candidate
from .corridor import CorridorEnvironment
from .measuring import held_out_measures
from .starts import QUIET_CPU, ready_teacher

BATCH = 128
# A method whose `teacher` is this word gets the task's own tiny teacher.
TRAINED_TEACHER = "trained"
_TRAINING = {
    "per_device_train_batch_size": BATCH,
    "num_generations": 8,
    # A falling rate would flatten any curve.
    "lr_scheduler_type": "constant",
    # Prompts of a few tokens are not worth packing.
    "share_prompts": False,
    "correctness_reward": "correctness_reward",
}
_TRAINING_MEANS = {"k_eff": "shaping/k_eff", "coverage": "shaping/coverage", "entropy": "entropy"}


class _Grader:
    """The task's reward. TRL shows it every rollout, also those that dynamic sampling drops, so it counts them."""

    def __init__(self, task: SuiteTask) -> None:
        self.task = task
        self.sampled = 0

    def correctness_reward(self, prompts: Sequence[str], completions: Sequence[str], **kwargs: Any) -> list[float]:
        self.sampled += len(completions)
        environments = kwargs.get("environments")
        if environments:
            # An episode is graded by the doors that it tried.
            prompts = list(map(question_of, prompts))
            completions = [" ".join(played.doors) for played in environments]
        return self.gate(prompts, completions)

    def gate(self, prompts: Sequence[str], completions: Sequence[str], **kwargs: object) -> list[float]:
        return list(map(self.task.reward, prompts, completions))


class _Budget(TrainerCallback):
    """Ends the run before a batch that could overdraw its rollouts, and scores the policy at three quarters."""

    def __init__(self, grader: _Grader, rollouts: int) -> None:
        self._grader = grader
        self._rollouts = rollouts
        self.earlier: float | None = None

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        # Until the batch's last iteration, the next step samples nothing.
        if state.global_step % args.num_iterations:
            return
        task = self._grader.task
        sampled = self._grader.sampled
        if self.earlier is None and sampled >= 0.75 * self._rollouts:
            self.earlier = held_out_measures(task, kwargs["model"].eval(), kwargs["processing_class"])[task.measure]
        rounds = args.dynamic_sampling_rounds if args.dynamic_sampling else 1
        if sampled + BATCH * rounds > self._rollouts:
            control.should_training_stop = True


def check_candidate(candidate: Candidate) -> None:
    """Raises now what its trainer would raise, which may be many runs later."""
    plan = plan_shaping(None, candidate.fresh_methods(), [], None)
    args = adjusted_settings(plan.methods, _config(candidate, {}))
    # The trainer will give these warnings itself.
    with warnings.catch_warnings(action="ignore"):
        check_settings(args, plan, shapes=True)


def _config(candidate: Candidate, of_this_run: dict[str, Any]) -> ShapedGRPOConfig:
    config: ShapedGRPOConfig
    (config,) = build_settings([ShapedGRPOConfig], _TRAINING | dict(candidate.settings) | QUIET_CPU | of_this_run)
    return config


def start_scores(task: SuiteTask, start: Path) -> dict[str, Any]:
    policy = start / "policy"
    measures = held_out_measures(
        task, AutoModelForCausalLM.from_pretrained(policy), AutoTokenizer.from_pretrained(policy)
    )
    return measures | {"rollouts": 0}


def trial_scores(task: SuiteTask, start: Path, candidate: Candidate, folder: Path, is_logged: bool) -> dict[str, Any]:
    grader = _Grader(task)
    rewards: dict[Any, float] = {grader.correctness_reward: 1.0}
    if isinstance(task, UnsoundReasoning) and (candidate.process_reward or is_logged):
        gate = grader.gate if candidate.process_gate else None
        rewards[GatedProcessReward(start / "reward-model", gate=gate, batch_size=BATCH)] = candidate.process_reward
    of_this_run = {
        "output_dir": str(folder),
        "seed": task.seed,
        "learning_rate": task.learning_rate * candidate.learning_rate_factor,
        "max_steps": task.batches * candidate.settings.get("num_iterations", 1),
        "max_completion_length": task.max_tokens,
        "reward_weights": list(rewards.values()),
        "log_rollouts": is_logged,
        "log_uncertainty": is_logged,
    }
    methods = candidate.fresh_methods()
    rows: list[dict[str, Any]] = [{"prompt": prompt, "answer": task.gold(prompt)} for prompt in task.train]
    for method in methods:
        if getattr(method, "teacher", None) == TRAINED_TEACHER:
            vars(method)["teacher"] = str(ready_teacher(task, start))
    playing: dict[str, Any] = {"answer_extractor": task.answer}
    if isinstance(task, Corridor):
        rows = [{"prompt": [{"role": "user", "content": prompt}]} for prompt in task.train]
        of_this_run["max_tool_calling_iterations"] = task.max_calls
        playing = {"answer_extractor": "actions", "environment_factory": partial(CorridorEnvironment, task)}
        os.environ["TRL_EXPERIMENTAL_SILENCE"] = "1"
    budget = _Budget(grader, BATCH * task.batches)
    trainer = ShapedGRPOTrainer(
        str(start / "policy"),
        list(rewards),
        _config(candidate, of_this_run),
        Dataset.from_list(rows),
        methods=methods,
        callbacks=[budget],
        **playing,
    )
    trainer.remove_callback(PrinterCallback)
    trainer.train()
    # Nothing is logged before the end, so the one entry has the means of the whole run.
    (means,) = trainer.state.log_history
    return {
        "rollouts": grader.sampled,
        **held_out_measures(task, trainer.model.eval(), trainer.processing_class),
        "at_three_quarters": budget.earlier,
        **{name: means[key] for name, key in _TRAINING_MEANS.items() if means.get(key) is not None},
    }
