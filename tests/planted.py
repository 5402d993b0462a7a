"""Runs of stock TRL with a failure planted, and healthy ones. All have TRL's default logging.

`python -m tests.planted 1 2 3` diagnoses each with those seeds, follows the advice, and prints a table.
"""

import logging
import re
import sys
import tempfile
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pandas as pd
import pytest
import torch
import transformers
from datasets import Dataset
from joblib import Parallel, delayed
from transformers import PrinterCallback
from trl import GRPOConfig, GRPOTrainer

from trl_shaping import DiagnosisCallback
from trl_shaping.analysis import diagnose
from trl_shaping.experiments.suite.measuring import held_out_measures
from trl_shaping.experiments.suite.starts import ready_start
from trl_shaping.experiments.suite.trials import start_scores
from trl_shaping.tasks.toy_tasks import NUMBERS, NeedlessLength, SuiteTask

from . import stand_in_vllm, tiny

LEARNING_RATE = 5e-4


class Task(NeedlessLength):
    """The start pauses two to four times before it answers. For a third of the words its likeliest number is wrong."""

    name = "planted"

    def draw_word(self, word, place, rng):
        right, wrong = rng.sample(NUMBERS, 2)
        return [right], dict.fromkeys(NUMBERS, 0.01) | {right: 0.3 + 0.45 * place, wrong: 0.6 - 0.45 * place}

    def first_reply(self, prompt, rng):
        return "hmm " * rng.randint(2, 4) + SuiteTask.first_reply(self, prompt, rng)


def format_reward(completions, **kwargs):
    return [0.2 * bool(re.fullmatch(r"(hmm )*\d+ \d+", text)) for text in completions]


def lucky_reward(completions, **kwargs):
    return [2.0 * text.endswith(" 7") for text in completions]


def rounded(weight, bits):
    step = weight.abs().amax(-1, keepdim=True).clamp(min=1e-9) / (2 ** (bits - 1) - 1)
    return (weight / step).round() * step


EVALUATING = {"eval_strategy": "steps", "eval_steps": 20, "per_device_eval_batch_size": 384, "num_generations_eval": 4}
HEALTHY = {
    "plain": {},
    "with a format reward": {"side": format_reward},
    "with evaluation and a KL term": EVALUATING | {"beta": 0.04},
    "with two updates a batch": {"num_iterations": 2},
    "with a sampler of 8 bits": {"sampler": partial(rounded, bits=8)},
}
# By failure: the troubles that name its true cause, and what differs from the plain run.
PLANTED = {
    "The learning rate is 30 times too low": (["no_progress"], {"learning_rate": LEARNING_RATE / 30}),
    "The learning rate is 30 times too high": (["collapse", "instability"], {"learning_rate": LEARNING_RATE * 30}),
    "A side reward pays any answer that ends in 7": (["reward_hacking"], {"side": lucky_reward}),
    "The length limit is too low": (["cut_off"], {"max_completion_length": 3}),
    "The grader looks for tags that are never written": (["dead_reward"], {"needs_tags": True, "side": format_reward}),
    "The temperature is 0.1": (["level_groups"], {"temperature": 0.1}),
    "There are only 4 training prompts": (["overfitting"], EVALUATING | {"prompts": 4}),
    "Importance ratios outside 0.99 to 1.01 mask a rollout": (
        ["masked_updates"],
        {
            "sampler": partial(rounded, bits=6),
            "vllm_importance_sampling_clip_min": 0.99,
            "vllm_importance_sampling_clip_max": 1.01,
        },
    ),
    "The weights never reach the sampler": (["sampler_gap"], {"sampler": "stale"}),
    "The entropy is penalised": (["entropy_collapse"], {"entropy_coef": -2.0}),
}
# What a user would do on reading each piece of advice, with no knowledge of what was planted.
FOLLOWING = {
    r"(?:Raise|Lower) learning_rate from \S+ to ([\de.-]+\d)": lambda run, found: {"learning_rate": float(found[1])},
    r"Pay \w+ only for correct answers": lambda run, found: {"is_gated": True},
    r"Double max_completion_length": lambda run, found: {"max_completion_length": 2 * run["max_completion_length"]},
    r"check the columns and the format": lambda run, found: {"needs_tags": False},
    r"Raise temperature": lambda run, found: {"temperature": 1.0},
    r"Train on more prompts": lambda run, found: {"prompts": None},
    r'vllm_importance_sampling_mode to "(\w+)"': lambda run, found: {"vllm_importance_sampling_mode": found[1]},
    r"check that the weights reach it": lambda run, found: {"sampler": torch.clone},
    r"Raise entropy_coef, to ([\d.]+)": lambda run, found: {"entropy_coef": float(found[1])},
}


def train(starts, folder, seed, *, sampler=None, side=None, is_gated=False, needs_tags=False, prompts=None, **changes):
    """Gives the diagnosis, the troubles that were named during training, and the held-out accuracy."""
    task = Task(seed)

    def correctness_reward(prompts, completions, **kwargs):
        if needs_tags:
            completions = ["".join(re.findall("<answer>(.*)</answer>", text)) for text in completions]
        return list(map(task.reward, prompts, completions))

    def gated_reward(**kwargs):
        return [paid * right for paid, right in zip(side(**kwargs), correctness_reward(**kwargs), strict=True)]

    settings = tiny.settings(folder, max_steps=200, learning_rate=LEARNING_RATE, seed=seed, use_vllm=bool(sampler))
    settings |= {"per_device_train_batch_size": 32, "num_generations": 8, "max_completion_length": task.max_tokens}
    settings |= {"activation_checkpointing": False, "logging_steps": GRPOConfig.logging_steps}
    rewards = [correctness_reward]
    if side:
        rewards.append(gated_reward if is_gated else side)
    with sampling_with(sampler):
        trainer = GRPOTrainer(
            str(ready_start(task, starts / str(seed)) / "policy"),
            rewards,
            GRPOConfig(**settings | changes),
            Dataset.from_dict({"prompt": task.train[:prompts]}),
            Dataset.from_dict({"prompt": task.test}),
            callbacks=[live := DiagnosisCallback()],
        )
        trainer.remove_callback(PrinterCallback)
        trainer.train()
    trainer.save_state()
    accuracy = held_out_measures(task, trainer.model.eval(), trainer.processing_class)["accuracy"]
    return diagnose(folder), live.troubles, accuracy


@contextmanager
def sampling_with(sampler):
    """The stand-in for vLLM, with weights that pass through `sampler`. It samples a whole batch at once."""

    def load_weights(engine, weights, load=stand_in_vllm.LLM.load_weights):
        load(engine, [] if sampler == "stale" else [(name, sampler(weight)) for name, weight in weights])

    @torch.no_grad()
    def generate(engine, prompts, sampling_params, use_tqdm=False):
        ids = torch.tensor([prompt["prompt_token_ids"] for prompt in prompts])
        options = {"do_sample": True, "top_k": 0, "output_scores": True, "return_dict_in_generate": True}
        result = engine.model.generate(ids, max_new_tokens=sampling_params.max_tokens, **options)
        logprobs = engine.model.compute_transition_scores(result.sequences, result.scores, normalize_logits=True)
        replies = []
        for prompt, row, values in zip(ids.tolist(), result.sequences.tolist(), logprobs.tolist(), strict=True):
            tokens = row[len(prompt) :]
            end = engine.model.config.eos_token_id
            tokens = tokens[: tokens.index(end) + 1] if end in tokens else tokens
            listed = [{token: SimpleNamespace(logprob=values[i], rank=1)} for i, token in enumerate(tokens)]
            output = SimpleNamespace(token_ids=tokens, logprobs=listed)
            replies.append(SimpleNamespace(prompt_token_ids=prompt, outputs=[output]))
        return replies

    with pytest.MonkeyPatch.context() as patch:
        if sampler:
            for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"):  # TRL sets them for vLLM
                patch.setenv(name, "0")
                patch.delenv(name)
            stand_in_vllm.install(patch, None)
            patch.setattr(stand_in_vllm.LLM, "load_weights", load_weights)
            patch.setattr(stand_in_vllm.LLM, "generate", generate)
        yield


def following(diagnosis, run):
    """The run's settings after the advice on its likeliest cause, or None if there is none that we can follow."""
    for pattern, change in FOLLOWING.items():
        if diagnosis.found and (found := re.search(pattern, diagnosis.found[0].advice[0])):
            return run | change({"max_completion_length": Task.max_tokens} | run, found)
    return None


def outcome(root, seed, case):
    torch.set_num_threads(1)
    transformers.logging.disable_progress_bar()
    logging.disable(logging.WARNING)
    causes, run = PLANTED.get(case) or ([], HEALTHY[case])
    diagnosis, live, accuracy = train(root, root / f"{case}-{seed}", seed, **run)
    row = {"case": case, "seed": seed, "troubles": diagnosis.troubles, "live": live, "accuracy": accuracy}
    if causes:
        cure = following(diagnosis, run)
        row["is_first"] = bool(set(diagnosis.troubles[:1]) & set(causes))
        row["is_named_live"] = bool(set(live) & set(causes))
        row["cured"] = train(root, root / f"{case}-{seed}-cured", seed, **cure)[2] if cure else accuracy
    print(row, flush=True)
    return row | {"start": start_scores(Task(seed), root / str(seed))["accuracy"]}


def main(seeds, root):
    jobs = [delayed(outcome)(root, seed, case) for case in [*HEALTHY, *PLANTED] for seed in seeds]
    table = pd.DataFrame(Parallel(n_jobs=-1)(jobs))
    healthy = table[table["case"].isin(list(HEALTHY))]
    plain = table[table["case"] == "plain"][["start", "accuracy"]].mean()
    print(f"\nA plain run goes from {plain['start']:.1f}% to {plain['accuracy']:.1f}%.")
    for column in ("troubles", "live"):
        print(f"Healthy runs with an alarm in {column}: {healthy[column].map(bool).sum()} of {len(healthy)}")
    by_case = table[table["case"].isin(list(PLANTED))].groupby("case", sort=False)
    summary = by_case[["is_first", "is_named_live"]].sum().join(by_case[["accuracy", "cured"]].mean().round(1))
    summary["recovered"] = ((summary["cured"] - plain["start"]) / (plain["accuracy"] - plain["start"])).round(2)
    print(summary.to_string())


if __name__ == "__main__":
    from tests.planted import main as importable_main  # so that the workers can import what they run

    with tempfile.TemporaryDirectory() as folder:
        importable_main(list(map(int, sys.argv[1:])), Path(folder))
