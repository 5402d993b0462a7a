"""Settings that would make a run differ from what its user meant."""

import warnings
from collections.abc import Mapping, Sequence
from itertools import combinations

from accelerate import Accelerator
from datasets import Dataset, IterableDataset
from transformers import PreTrainedConfig
from trl import GRPOConfig

from ..._utils.errors import InputError, require_column, require_known
from ...methods import EARS, VANE, Setup, ShapingMethod
from ...methods.engine.entries import MethodEntry
from ...methods.engine.stack import MethodStack
from ...methods.registry import config_settings
from ...rewards import VANEReward
from ...rewards.entries import RewardEntry
from ..configs import shaping_setting
from ..plan import ShapingPlan

# TRL's other losses take one advantage for a whole rollout. A per-token method also assumes the clipped ratio.
_FOR_TURNS: dict[str, tuple[object, ...]] = {
    "loss_type": ("grpo", "dapo", "bnpo", "dr_grpo", "cispo", "sapo"),
    "importance_sampling_level": ("token",),
    "off_policy_mask_threshold": (None,),
}
_FOR_TOKENS = _FOR_TURNS | {"loss_type": _FOR_TURNS["loss_type"][:4], "delta": (None,)}


def check_settings(args: GRPOConfig, plan: ShapingPlan, shapes: bool) -> None:
    """`shapes` says whether a method or a subclass's hook takes the place of TRL's advantages."""
    stack = plan.stack
    if shapes:
        require_known("scale_rewards", args.scale_rewards, ("group", "batch", "none"))
    _check_scaling(args, stack)
    if stack.token_method is not None:
        _check_loss(args, stack.token_method, "per-token", _FOR_TOKENS)
    for entry in stack.turn_methods:
        _check_loss(args, entry, "per-turn", _FOR_TURNS)
    setup = Setup(
        group_size=args.num_generations,
        scale_rewards=args.scale_rewards,
        micro_batch_size=args.per_device_train_batch_size,
        is_on_policy=_is_on_policy(args),
        loss_type=args.loss_type,
        beta=args.beta,
        normalizes_rewards=normalizes_rewards(args),
        methods=tuple(entry.method for entry in plan.methods),
    )
    check_methods(args, setup, plan)


def check_methods(args: GRPOConfig, setup: Setup, plan: ShapingPlan) -> None:
    """The checks that the async trainer makes too."""
    for kind in (EARS, VANE):
        _warn_if_unused(kind, args, setup.methods)
    in_rewards = [MethodEntry(reward.method) for reward in plan.functions if isinstance(reward, VANEReward)]
    entries = [*plan.methods, *in_rewards]
    vanes = [entry for entry in entries if isinstance(entry.method, VANE)]
    if any(one.overlaps(other) for one, other in combinations(vanes, 2)):
        raise InputError("VANE is given twice, as a method or as a VANEReward, and would shape the rewards twice.")
    for entry in plan.methods:
        entry.method.check(setup)
        if "turns" in entry.needs:
            setup.require_summed_rewards(entry.method, "the turns' rewards do not add up to a sum of z-scores")
    if setup.scale_rewards != "group" or setup.normalizes_rewards:
        return
    for entry in entries:
        if entry.overrides("shape_rewards") and entry.method.acts_on_level_groups and entry.method.reads_rewards:
            warnings.warn(
                f"{entry.name} shapes the rewards of groups whose rewards are equal. With "
                'scale_rewards="group", dividing by such a group\'s std cancels the size of its term, so the term gets '
                'advantages of full size even where every answer is wrong. Set scale_rewards="none".',
                stacklevel=4,
            )


def has_rotary_positions(model_config: PreTrainedConfig) -> bool:
    """If so, more padding on the left leaves a rollout's log-probs as they are."""
    return bool(getattr(model_config.get_text_config(), "rope_parameters", None))


def normalizes_rewards(args: GRPOConfig) -> bool:
    return bool(getattr(args, "multi_objective_aggregation", None) == "normalize_then_sum")


def _check_scaling(args: GRPOConfig, stack: MethodStack) -> None:
    if not normalizes_rewards(args) and args.scale_rewards != "batch":
        return
    setting = "multi_objective_aggregation" if normalizes_rewards(args) else "scale_rewards"
    for entry in [*stack.reward_shapers, *stack.defining("rollouts_to_keep")]:
        if entry.sources:
            raise InputError(
                f'{setting}="{getattr(args, setting)}" divides by the std of the whole batch, so {entry.name} '
                "would also change the advantages outside its sources. Leave it at its default."
            )
    for entry in stack.defining("compute_advantages"):
        if not entry.method.reads_rewards:
            raise InputError(
                f'{setting}="{getattr(args, setting)}" has no meaning with {entry.name}, whose advantages '
                "do not come from the rewards. Leave it at its default."
            )


def listed_sources(args: GRPOConfig, dataset: Dataset | IterableDataset) -> list[str] | None:
    """The data's sources, or None if the run has none or the data is a stream."""
    column = shaping_setting(args, "source_column")
    return sorted(map(str, dataset.unique(column))) if column and hasattr(dataset, "unique") else None


def check_sources(
    args: GRPOConfig, methods: Sequence[MethodEntry], rewards: Sequence[RewardEntry], dataset: Dataset | IterableDataset
) -> None:
    """Refuse a source that a method or a reward names, but the data lacks."""
    column = shaping_setting(args, "source_column")
    limits = [(entry.name, entry.sources) for entry in methods] + [(entry.name, entry.sources) for entry in rewards]
    if column and getattr(dataset, "column_names", None):
        require_column([column], dataset.column_names, "source_column")
    known = listed_sources(args, dataset)
    for name, sources in limits:
        if sources and not column:
            raise InputError(f"{name} has sources, but no source_column says which source a row has.")
        if sources and known:
            for source in sorted(sources):
                require_known(f"source of {name}:", source, known)


def check_model_settings(
    args: GRPOConfig, stack: MethodStack, model_config: PreTrainedConfig, has_aux_loss: bool
) -> None:
    """The checks that need the model."""
    per_micro_batch = {
        "an entropy bonus": args.entropy_coef != 0 or args.use_adaptive_entropy,
        "a router's auxiliary loss": has_aux_loss,
        'loss_type "bnpo" over several micro-batches': args.loss_type == "bnpo" and args.steps_per_generation > 1,
    }
    droppers = stack.defining("rollouts_to_keep")
    for term, is_on in per_micro_batch.items():
        if droppers and is_on:
            raise InputError(
                f"{droppers[0].name} takes rollouts out of the loss, which has no meaning with {term}: that is a "
                "mean over each micro-batch, however few of its rollouts are left."
            )
    stores_logps = args.beta != 0 or not _is_on_policy(args)
    if shaping_setting(args, "dynamic_sampling") and stores_logps and not has_rotary_positions(model_config):
        raise InputError(
            f"dynamic_sampling pads prompts again, which moves the positions of a {model_config.model_type} model, so "
            "the old or reference log-probs would be wrong. Use beta 0 with one update for each rollout, or a model "
            "with rotary positions."
        )


def _is_on_policy(args: GRPOConfig) -> bool:
    return bool(args.gradient_accumulation_steps % (args.steps_per_generation * args.num_iterations) == 0)


def _check_loss(args: GRPOConfig, entry: MethodEntry, kind: str, allowed: Mapping[str, tuple[object, ...]]) -> None:
    for name, values in allowed.items():
        if getattr(args, name) not in values:
            raise InputError(
                f"{name}={getattr(args, name)!r} has no meaning with {entry.name}'s {kind} advantages. "
                f"Use {' or '.join(map(repr, values))}."
            )


def check_parallelism(accelerator: Accelerator) -> None:
    config = accelerator.parallelism_config
    if config is not None and config.non_data_parallel_size > 1:
        raise InputError(
            "Tensor, context and sequence parallelism give several ranks the same prompts, so the ranks' batches are "
            "not whole groups. Use DDP, FSDP or DeepSpeed ZeRO. vllm_tensor_parallel_size is not affected."
        )


def _warn_if_unused(kind: type[ShapingMethod], args: GRPOConfig, methods: Sequence[ShapingMethod]) -> None:
    name = kind.__name__
    in_use = next((method for method in methods if isinstance(method, kind)), None)
    given = config_settings(kind, args)
    unused = [f"{name.lower()}_{key}" for key, value in given.items() if getattr(in_use, key, None) != value]
    if unused:
        reason = f"{name} is not among the methods" if in_use is None else f"the {name} object has its own settings"
        warnings.warn(f"Not used, because {reason}: {', '.join(unused)}.", stacklevel=5)
