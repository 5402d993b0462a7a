"""The `train` job."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, cast

from datasets import Dataset
from transformers import TrainerCallback
from trl import GRPOConfig, ModelConfig

from .._utils.errors import InputError
from .._utils.mistakes import Mistakes
from .._utils.names import check_arguments, resolve, split_entry
from .._utils.settings import Config, setting
from .._utils.yaml_text import inline_mapping
from ..agents import ToolArguments, function_at
from ..methods.engine.stack import MethodStack
from ..methods.registry import method_entry
from ..rewards.entries import RewardEntry, reward_name
from ..rewards.from_config import build_rewards, check_data, check_rewards, entry_weights
from ..sampling.checkpoints import lacks_chat_template
from ..tasks.as_in_trl import Rows, first_rows, is_in_trls_form
from ..tasks.splits import MixedDataArguments, load_training_data
from ..trainers import ShapedGRPOTrainer
from ..trainers.checks.settings import check_sources
from ..trainers.configs import AllMethodsConfig
from ..trainers.logs.live_diagnosis import DiagnosisCallback
from .running import (
    BatchArguments,
    FolderArguments,
    record_settings,
    train_and_save,
    trainer_arguments,
    training_settings,
)


@dataclass
class ShapingArguments(ToolArguments):
    method: list[str] = setting(
        ["grpo"],
        "One or more methods, each a name such as grpo, ears or vane, a dotted path, or '{name: ears, alpha: 1}'.",
    )
    reward_funcs: list[str] = setting(
        [], "Names or dotted paths, each alone or as a mapping with name, label, weight, clip, only_if and arguments."
    )
    reward_model_name_or_path: str | None = setting(None, "A reward model, which comes before reward_funcs.")
    rollout_func: str | None = setting(None, "The dotted path of a function that generates in place of TRL.")
    callbacks: list[str] = setting([], "Dotted paths of callbacks, each alone or as a mapping with name and arguments.")
    ignore_bias_buffers: bool = setting(False, "It has no effect, here or in `trl grpo`, whose configs may have it.")

    @staticmethod
    def check_values(values: Mapping[str, Any], mistakes: Mistakes) -> None:
        ToolArguments.check_values(values, mistakes)
        if values.get("rollout_func"):
            with mistakes.noted():
                function_at("rollout_func", values["rollout_func"])
        for entry in values.get("method", ()):
            with mistakes.noted():
                method_entry(entry)
        check_rewards(_reward_entries(values), mistakes)
        for entry in values.get("callbacks", ()):
            with mistakes.noted():
                _callback_maker(entry)
        if not values.get("model_name_or_path"):
            mistakes.messages.append("model_name_or_path is not set.")
        if not (values.get("dataset_name") or values.get("datasets") or values.get("environment_factory")):
            mistakes.messages.append("dataset_name is not set.")


SETTINGS = (ShapingArguments, MixedDataArguments, BatchArguments, FolderArguments, ModelConfig, AllMethodsConfig)


def train(config: Config = None, **keys: object) -> ShapedGRPOTrainer:
    """Train a policy with GRPO and any shaping methods, save it in `output_dir`, and return the trainer.

    Args:
        config: A YAML file, or a mapping of keys.
        **keys: `method`, `reward_funcs`, `dataset_name` and the other keys that `trl-shaping train --help` lists, and
            those of TRL's `GRPOConfig` and `ModelConfig`. They win over the config. Methods, rewards, tools and
            environments may be objects.

    Examples:
        >>> train("base.yaml", method={"name": "ears", "alpha": 1}, output_dir="runs/ears")
    """
    return train_and_save(build_trainer(config, **keys))


def build_trainer(config: Config = None, **keys: object) -> ShapedGRPOTrainer:
    shaping, data, batch, folder, model, args = training_settings(SETTINGS, config, keys)
    inputs = shaping_inputs(shaping, data, model, args)
    prompts_per_batch = args.generation_batch_size // args.num_generations
    rows = inputs["train_dataset"]
    # TRL's sampler drops an incomplete batch, so with too few prompts it would train on nothing.
    if isinstance(rows, Dataset) and len(rows) < prompts_per_batch:
        raise InputError(f"A generation batch takes {prompts_per_batch} prompts, but the data has only {len(rows)}.")
    trainer = ShapedGRPOTrainer(**inputs, **trainer_arguments(model, args))
    record_settings(trainer, shaping, data, batch, folder, model)
    return trainer


def shaping_inputs(
    shaping: ShapingArguments, data: MixedDataArguments, model: ModelConfig, args: GRPOConfig
) -> dict[str, Any]:
    """A trainer's methods, rewards and data, checked against each other. The rewards' weights go into `args`."""
    methods = [method_entry(entry, args) for entry in shaping.method]
    rewards = build_rewards(_reward_entries(vars(shaping)))
    agent = shaping.trainer_arguments()
    if not (rewards or MethodStack(methods).needs_no_reward or shaping.environment_factory):
        raise InputError("reward_funcs is not set.")
    weights = entry_weights(rewards)
    if weights and args.reward_weights:
        raise InputError("Weights are given both in reward_funcs and as reward_weights. Keep one of the two.")
    args.reward_weights = weights or args.reward_weights
    if args.reward_weights and len(args.reward_weights) != len(rewards):
        raise InputError(f"There are {len(rewards)} reward_funcs but {len(args.reward_weights)} reward_weights.")

    rows, test = _load_data(data, model, args, has_tools=bool(agent))
    if shaping.rollout_func:
        agent["rollout_func"] = function_at("rollout_func", shaping.rollout_func)
    # These checks come before the model loads, and their mistakes are reported together.
    mistakes = Mistakes()
    with mistakes.noted():
        check_sources(args, methods, rewards, rows)
    for split in (rows, test):
        if split is None:
            continue
        sample = first_rows(split)
        for reward in rewards:
            with mistakes.noted():
                check_data(reward, sample, args.source_column)
    mistakes.raise_any()
    return {
        # The weights are in `args` by now, and the trainer refuses to be given them twice.
        "reward_funcs": [replace(reward, weight=None) for reward in rewards],
        "methods": methods,
        "train_dataset": rows,
        "eval_dataset": test,
        "callbacks": list(map(_build_callback, shaping.callbacks)),
        **agent,
    }


def _load_data(
    data: MixedDataArguments, model: ModelConfig, args: GRPOConfig, has_tools: bool
) -> tuple[Rows | None, Rows | None]:
    """The rows to train on and the rows to evaluate on."""
    # With no dataset, the environment's `reset` gives the prompts.
    if not (data.dataset_name or data.datasets):
        return None, None
    is_trl_mixture = is_in_trls_form(data.datasets)
    # TRL finds tool calls only in the reply to a chat.
    if has_tools and not (is_trl_mixture or data.dataset_streaming):
        options = {"chat": True} | inline_mapping("dataset_options", data.dataset_options)
        data = replace(data, dataset_options=cast(str, options))
    if data.datasets and not is_trl_mixture:
        args.source_column = args.source_column or "source"
    as_strings = lacks_chat_template(model.model_name_or_path, args.trust_remote_code)
    evaluates = args.eval_strategy != "no" or args.eval_on_start
    return load_training_data(data, args.source_column, evaluates, as_strings)


def _reward_entries(values: Mapping[str, Any]) -> list[object]:
    entries = list(values.get("reward_funcs", ()))
    model = values.get("reward_model_name_or_path")
    if model:
        # `trl grpo` also puts the reward model first, so `reward_weights` mean the same in both.
        entries.insert(0, RewardEntry(model, reward_name(model)))
    return entries


def _callback_maker(entry: object) -> Callable[[], object]:
    """Checks a callback's entry, and returns a function that builds it. A check of a config then builds nothing."""
    name, arguments = split_entry("callback", entry)
    target = resolve("callback", name, {"DiagnosisCallback": DiagnosisCallback})
    if isinstance(target, TrainerCallback) and not arguments:
        return lambda: target
    if not callable(target) or (isinstance(target, type) and not issubclass(target, TrainerCallback)):
        raise InputError(f"The callback '{name}' must be a class of TrainerCallback, or a function that makes one.")
    check_arguments(str(name), target, arguments)
    return lambda: target(**arguments)


def _build_callback(entry: object) -> TrainerCallback:
    callback = _callback_maker(entry)()
    if not isinstance(callback, TrainerCallback):
        raise InputError(f"The callback {entry!r:.100} gave {callback!r:.100}, which is no TrainerCallback.")
    return callback
