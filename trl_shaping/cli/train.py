"""`trl-shaping train`."""

import inspect
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from trl import ModelConfig

from .._names import InputError, call_with, numbered, resolve, split_entry
from ..methods import EARS, VANE, ShapingMethod
from ..methods.described import BY_NAME
from ..rewards.from_config import build_reward, check_data, entry_weights
from ..sampling.checkpoints import lacks_chat_template
from ..trainers import ShapedGRPOTrainer
from ..trainers.checks import is_on_policy
from ..trainers.configs import AllMethodsConfig, configured
from .parsing import parse
from .running import FolderArguments, guard_folder, record_settings, train_and_save, trainer_arguments
from .splits import DataArguments, load_splits
from .yaml_text import inline_yaml

_PLAIN_TRL = ("grpo", "dapo", "entropy_reg")
_DAPO_EPSILON_HIGH = 0.28


@dataclass
class ShapingArguments:
    method: list[str] = field(
        default_factory=lambda: ["grpo"],
        metadata={"help": "One or more of grpo, ears, vane, a baseline and the dotted paths of ShapingMethod classes."},
    )
    reward_funcs: list[str] = field(
        default_factory=list,
        metadata={"help": "Names or dotted paths, each alone or as a mapping with 'name', 'weight' and arguments."},
    )


def run(arguments: Sequence[str]) -> None:
    train_and_save(build_trainer(arguments))


def build_trainer(arguments: Sequence[str]) -> ShapedGRPOTrainer:
    types = (ShapingArguments, DataArguments, FolderArguments, ModelConfig, AllMethodsConfig)
    shaping, data, folder, model, args = parse("train", arguments, types)
    guard_folder(folder, args)
    methods = [method for entry in shaping.method if (method := _build_method(inline_yaml(entry), args))]
    rewards = [build_reward(inline_yaml(entry)) for entry in shaping.reward_funcs]
    if not rewards:
        raise InputError("reward_funcs is not set.")
    weights = entry_weights(rewards)
    if weights and args.reward_weights:
        raise InputError("Weights are given both in reward_funcs and as reward_weights. Keep one of the two.")
    args.reward_weights = weights or args.reward_weights
    if args.reward_weights and len(args.reward_weights) != len(rewards):
        raise InputError(f"There are {len(rewards)} reward_funcs but {len(args.reward_weights)} reward_weights.")

    as_strings = lacks_chat_template(model.model_name_or_path, args.trust_remote_code)
    train, test = load_splits(data, args.eval_strategy != "no" or args.eval_on_start, as_strings)
    for reward in rewards:
        for split in filter(None, (train, test)):
            check_data(reward.function, reward.name, split)
    prompts_per_batch = args.generation_batch_size // args.num_generations
    if len(train) < prompts_per_batch:
        raise InputError(f"A generation batch takes {prompts_per_batch} prompts, but the data has only {len(train)}.")

    trainer = ShapedGRPOTrainer(
        reward_funcs=[reward.function for reward in rewards],
        methods=methods,
        train_dataset=train,
        eval_dataset=test,
        **trainer_arguments(model, args),
    )
    trainer.reward_func_names = numbered(trainer.reward_func_names)  # TRL merges the logs of rewards with one name
    record_settings(trainer, shaping, data, model)
    return trainer


def _build_method(entry: object, args: AllMethodsConfig) -> ShapingMethod | None:
    name, arguments = split_entry("method", entry)
    built_in = dict.fromkeys(_PLAIN_TRL) | BY_NAME | {"ears": configured(EARS, args), "vane": configured(VANE, args)}
    target: Any = resolve("method", name, built_in)
    if name == "dapo":
        _set_up_dapo(args)
    if name == "entropy_reg" and not (args.entropy_coef or args.use_adaptive_entropy):
        raise InputError("The method 'entropy_reg' needs entropy_coef, for which the EARS paper gives no value.")
    if inspect.isclass(target) or inspect.isfunction(target):
        target = call_with(name, target, arguments)
    elif arguments:
        raise InputError(f"The method '{name}' takes no arguments here. EARS and VANE take keys such as ears_alpha.")
    if name not in _PLAIN_TRL and not isinstance(target, ShapingMethod):
        raise InputError(f"The method '{name}' is not a ShapingMethod.")
    return target


def _set_up_dapo(args: AllMethodsConfig) -> None:
    if args.loss_type != "dapo":
        raise InputError(f"The method 'dapo' has the token-mean loss, loss_type 'dapo', but got '{args.loss_type}'.")
    args.epsilon_high = _DAPO_EPSILON_HIGH if args.epsilon_high is None else args.epsilon_high
    if is_on_policy(args):
        warnings.warn(
            "With one update for each rollout, DAPO's higher clip never acts. Raise num_iterations.", stacklevel=1
        )
