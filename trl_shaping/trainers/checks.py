"""Settings that would make a run differ from what its user meant."""

import warnings
from collections.abc import Sequence
from dataclasses import fields
from typing import Any

from trl import GRPOConfig

from .._names import InputError, require_known
from ..methods import EARS, VANE, Setup, ShapingMethod
from ..rewards import VANEReward
from .configs import configured


def check_shaping_settings(args: GRPOConfig, methods: Sequence[ShapingMethod], reward_funcs: Sequence[Any]) -> None:
    if args.multi_objective_aggregation != "sum_then_normalize":
        raise InputError(
            f'multi_objective_aggregation="{args.multi_objective_aggregation}" has no meaning with a shaping method, '
            'which works on the weighted sum of the rewards. Use "sum_then_normalize".'
        )
    require_known("scale_rewards", args.scale_rewards, ("group", "batch", "none"))
    if sum(isinstance(part, VANE | VANEReward) for part in (*methods, *reward_funcs)) > 1:
        raise InputError("VANE is given twice, as a method or as a VANEReward, and would shape the rewards twice.")
    setup = Setup(
        group_size=args.num_generations,
        scale_rewards=args.scale_rewards,
        micro_batch_size=args.per_device_train_batch_size,
        is_on_policy=is_on_policy(args),
    )
    for method in methods:
        method.check(setup)


def check_token_settings(args: GRPOConfig, method: ShapingMethod) -> None:
    """The others take one advantage for a whole rollout, or do not have the clipped ratio's gradient."""
    allowed: dict[str, tuple[object, ...]] = {
        "loss_type": ("grpo", "dapo", "bnpo", "dr_grpo"),
        "importance_sampling_level": ("token",),
        "off_policy_mask_threshold": (None,),
        "delta": (None,),
    }
    for name, values in allowed.items():
        if getattr(args, name) not in values:
            raise InputError(
                f"{name}={getattr(args, name)!r} has no meaning with {type(method).__name__}'s per-token advantages. "
                f"Use {' or '.join(map(repr, values))}."
            )


def is_on_policy(args: GRPOConfig) -> bool:
    return bool(args.gradient_accumulation_steps % (args.steps_per_generation * args.num_iterations) == 0)


def check_parallelism(accelerator: Any) -> None:
    config = accelerator.parallelism_config
    if config is not None and config.non_data_parallel_size > 1:
        raise InputError(
            "Tensor, context and sequence parallelism give several ranks the same prompts, so the ranks' batches are "
            "not whole groups. Use DDP, FSDP or DeepSpeed ZeRO. vllm_tensor_parallel_size is not affected."
        )


def warn_of_unused_settings(args: GRPOConfig, methods: Sequence[ShapingMethod]) -> None:
    _warn_if_unused(configured(EARS, args), methods)
    _warn_if_unused(configured(VANE, args), methods)


def _warn_if_unused(from_args: EARS | VANE, methods: Sequence[ShapingMethod]) -> None:
    name = type(from_args).__name__
    in_use = next((method for method in methods if isinstance(method, type(from_args))), None)
    unused = [
        f"{name.lower()}_{setting.name}"
        for setting in fields(from_args)
        if getattr(from_args, setting.name) not in (setting.default, getattr(in_use, setting.name, setting.default))
    ]
    if unused:
        reason = f"{name} is not among the methods" if in_use is None else f"the {name} object has its own settings"
        warnings.warn(f"Not used, because {reason}: {', '.join(unused)}.", stacklevel=4)
