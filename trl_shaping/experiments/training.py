"""The `train` job."""

from dataclasses import dataclass, replace
from typing import Any

from trl import ModelConfig

from .._utils.errors import InputError
from .._utils.settings import Config, setting
from ..methods.engine.stack import MethodStack
from ..methods.registry import method_entry
from ..rewards.from_config import build_reward, check_data, entry_weights
from ..sampling.checkpoints import lacks_chat_template
from ..tasks.splits import MixedDataArguments, load_mixture, load_splits
from ..trainers import ShapedGRPOTrainer
from ..trainers.checks.settings import check_sources
from ..trainers.configs import AllMethodsConfig
from .running import (
    BatchArguments,
    FolderArguments,
    record_settings,
    train_and_save,
    trainer_arguments,
    training_settings,
)


@dataclass
class ShapingArguments:
    method: list[str] = setting(
        ["grpo"],
        "One or more methods, each a name such as grpo, ears or vane, a dotted path, or '{name: ears, alpha: 1}'.",
    )
    reward_funcs: list[str] = setting(
        [], "Names or dotted paths, each alone or as a mapping with 'name', 'weight' and arguments."
    )


SETTINGS = (ShapingArguments, MixedDataArguments, BatchArguments, FolderArguments, ModelConfig, AllMethodsConfig)


def train(config: Config = None, **keys: Any) -> ShapedGRPOTrainer:
    """Train a policy with GRPO and any shaping methods, save it in `output_dir`, and return the trainer.

    Args:
        config: A YAML file, or a mapping of keys.
        **keys: `method`, `reward_funcs`, `dataset_name` and the other keys that `trl-shaping train --help` lists, and
            those of TRL's `GRPOConfig` and `ModelConfig`. They win over the config. Methods and reward functions may be
            objects.

    Examples:
        >>> train("base.yaml", method={"name": "ears", "alpha": 1}, output_dir="runs/ears")
    """
    return train_and_save(build_trainer(config, **keys))


def build_trainer(config: Config = None, **keys: Any) -> ShapedGRPOTrainer:
    shaping, data, batch, folder, model, args = training_settings(SETTINGS, config, keys)
    inputs = shaping_inputs(shaping, data, model, args)
    prompts_per_batch, count = args.generation_batch_size // args.num_generations, len(inputs["train_dataset"])
    if count < prompts_per_batch:
        raise InputError(f"A generation batch takes {prompts_per_batch} prompts, but the data has only {count}.")
    trainer = ShapedGRPOTrainer(**inputs, **trainer_arguments(model, args))
    record_settings(trainer, shaping, data, batch, folder, model)
    return trainer


def shaping_inputs(
    shaping: ShapingArguments, data: MixedDataArguments, model: ModelConfig, args: Any
) -> dict[str, Any]:
    """A trainer's methods, rewards and data, checked against each other. The rewards' weights go into `args`."""
    methods = [method_entry(entry, args) for entry in shaping.method]
    rewards = [build_reward(entry) for entry in shaping.reward_funcs]
    if not rewards and not MethodStack(methods).needs_no_reward:
        raise InputError("reward_funcs is not set.")
    weights = entry_weights(rewards)
    if weights and args.reward_weights:
        raise InputError("Weights are given both in reward_funcs and as reward_weights. Keep one of the two.")
    args.reward_weights = weights or args.reward_weights
    if args.reward_weights and len(args.reward_weights) != len(rewards):
        raise InputError(f"There are {len(rewards)} reward_funcs but {len(args.reward_weights)} reward_weights.")

    as_strings = lacks_chat_template(model.model_name_or_path, args.trust_remote_code)
    evaluates = args.eval_strategy != "no" or args.eval_on_start
    if data.datasets:
        args.source_column = args.source_column or "source"
        rows, test = load_mixture(data, args.source_column, evaluates, as_strings)
    else:
        rows, test = load_splits(data, evaluates, as_strings)
    check_sources(args, methods, rewards, rows)  # before the model loads
    for reward in rewards:
        for split in filter(None, (rows, test)):
            check_data(reward, split, args.source_column)
    unweighted = [replace(reward, weight=None) for reward in rewards]
    return {"reward_funcs": unweighted, "methods": methods, "train_dataset": rows, "eval_dataset": test}
