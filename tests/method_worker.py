"""Trains every published method, and dynamic sampling, on any number of ranks. Rollouts depend on no rank."""

import json
import random
import sys
from collections import Counter
from pathlib import Path

from accelerate import PartialState
from datasets import Dataset

from trl_shaping import ShapedGRPOConfig, ShapedGRPOTrainer
from trl_shaping.methods import EARS, VANE, ShapingMethod

from . import tiny
from .methods.cases import ENTRIES
from .same_update import flat_weights


class SeesEverything(ShapingMethod):
    needs = ("texts", "prompts")

    def shape_advantages(self, groups, advantages):
        for g, (row, texts) in enumerate(zip(groups.rows, groups.texts, strict=True)):
            advantages[g] += row["number"] + advantages.new_tensor([len(text) for text in texts])
        return advantages


RUNS = {name: {"methods": [entry]} for name, entry in ENTRIES.items()} | {
    "live_tokens": {"methods": ["live_tokens"], "reward_weights": [1, 0]},
    "own": {"methods": [SeesEverything()]},
    "list": {"methods": [VANE(embedding_model="policy"), "length_penalty", EARS(), "count_bonus", "live_tokens"]},
    "refill": {"methods": ["maxrl"], "dynamic_sampling": True},
    "refill_kl": {"methods": [EARS()], "dynamic_sampling": True, "beta": 0.1, "num_iterations": 2, "max_steps": 4},
    "refill_stream": {"methods": [], "dynamic_sampling": True, "is_stream": True},
    "normalized": {"methods": ["repeat_penalty"], "multi_objective_aggregation": "normalize_then_sum"},
}


def rows(count=7):
    return Dataset.from_dict({"prompt": [f"q{'x' * i}{i}" for i in range(count)], "number": list(range(count))})


def seeded_rollouts(prompts, trainer):
    """The rollouts of prompts 0 and 3 are all wrong, and those of 6 all right."""
    first, texts = trainer.accelerator.process_index * len(prompts), []
    for i, prompt in enumerate(prompts):
        draw = random.Random(f"{trainer.state.global_step} {prompt} {(first + i) % 4}")
        texts.append("y" * draw.randrange(5) + draw.choice({"0": "bc", "3": "bc", "6": "a"}.get(prompt[-1], "abc")))
    encode = trainer.processing_class
    completions = encode([text + encode.eos_token for text in texts])["input_ids"]
    return {"prompt_ids": encode(prompts)["input_ids"], "completion_ids": completions, "logprobs": None}


def accuracy_reward(completions, **kwargs):
    return [float(text.endswith("a")) for text in completions]


def format_reward(completions, **kwargs):
    return [0.1 * (len(text) % 3) for text in completions]


def last_letter(text):
    return text[-1]


def build(model, folder, methods, is_stream=False, trainer_class=ShapedGRPOTrainer, **settings):
    """Three groups of four a step, so on two ranks the middle group is split."""
    shared = {"per_device_train_batch_size": 6 // PartialState(cpu=True).num_processes, "max_steps": 3}
    shared |= {"gradient_accumulation_steps": 2, "optim": "sgd", "learning_rate": 0.05, "log_rollouts": True}
    return trainer_class(
        model,
        [accuracy_reward, format_reward],
        ShapedGRPOConfig(**tiny.settings(folder, **shared | settings)),
        rows().to_iterable_dataset() if is_stream else rows(),
        rows(2),
        methods=methods,
        rollout_func=seeded_rollouts,
        answer_extractor=last_letter,
    )


def main(model, folder):
    for name, settings in RUNS.items():
        trainer = build(model, folder / name, **settings)
        before, seen, prepare = flat_weights(trainer), Counter(), trainer._prepare_inputs

        def recording(batch, prepare=prepare, seen=seen):
            inputs = prepare(batch)
            seen.update(f"{value:.3f}" for value in inputs["advantages"].tolist() if abs(value) > 1e-3)
            return inputs

        trainer._prepare_inputs = recording
        trainer.train()
        result = {"update": (flat_weights(trainer) - before).tolist(), "logs": trainer.state.log_history[:-1]}
        (folder / name / f"{trainer.args.process_index}.json").write_text(json.dumps(result | {"seen": seen}))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
