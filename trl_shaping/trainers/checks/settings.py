"""Settings that would make a run differ from what its user meant."""

import warnings
from collections.abc import Mapping, Sequence
from itertools import combinations
from typing import Any

from trl import GRPOConfig

from ..._utils.errors import InputError, require_column, require_known
from ...methods import EARS, VANE, MaxRL, PassAtK, Setup, ShapingMethod, WeightedReinforce
from ...methods.engine.hooks import name_of, overrides
from ...methods.engine.sources import overlap, sources_of
from ...methods.engine.stack import MethodStack, needs_of
from ...methods.registry import config_settings
from ...rewards import VANEReward
from ...rewards.attributes import SOURCES, attribute_of, roles_of
from ...rewards.wrapping import reward_name
from ...rollouts.scoring import (
    DEFAULT_THRESHOLD,
    Scoring,
    find_correctness,
    known_correctness_rewards,
    no_reward,
    unknown_correctness,
)
from ..configs import shaping_setting

# TRL's other losses take one advantage for a whole rollout. A per-token method also assumes the clipped ratio.
_FOR_TURNS: dict[str, tuple[object, ...]] = {
    "loss_type": ("grpo", "dapo", "bnpo", "dr_grpo", "cispo", "sapo"),
    "importance_sampling_level": ("token",),
    "off_policy_mask_threshold": (None,),
}
_FOR_TOKENS = _FOR_TURNS | {"loss_type": _FOR_TURNS["loss_type"][:4], "delta": (None,)}
_ADD_OTHER_REWARDS = (MaxRL, PassAtK, WeightedReinforce)


def check_settings(
    args: GRPOConfig, methods: Sequence[ShapingMethod], stack: MethodStack, reward_funcs: Sequence[Any], shapes: bool
) -> None:
    """`shapes` says whether a method or a subclass's hook takes the place of TRL's advantages."""
    if shapes:
        require_known("scale_rewards", args.scale_rewards, ("group", "batch", "none"))
    _check_scaling(args, stack)
    if stack.token_method is not None:
        _check_loss(args, stack.token_method, "per-token", _FOR_TOKENS)
    for method in stack.turn_methods:
        _check_loss(args, method, "per-turn", _FOR_TURNS)
    setup = Setup(
        group_size=args.num_generations,
        scale_rewards=args.scale_rewards,
        micro_batch_size=args.per_device_train_batch_size,
        is_on_policy=_is_on_policy(args),
        loss_type=args.loss_type,
        beta=args.beta,
        normalizes_rewards=normalizes_rewards(args),
        methods=tuple(methods),
    )
    check_methods(args, setup, reward_funcs)


def check_methods(args: Any, setup: Setup, reward_funcs: Sequence[Any]) -> None:
    """The checks that the async trainer makes too."""
    for kind in (EARS, VANE):
        _warn_if_unused(kind, args, setup.methods)
    vanes = [part for part in (*setup.methods, *reward_funcs) if isinstance(part, VANE | VANEReward)]
    if any(overlap(sources_of(one), sources_of(other)) for one, other in combinations(vanes, 2)):
        raise InputError("VANE is given twice, as a method or as a VANEReward, and would shape the rewards twice.")
    for method in setup.methods:
        method.check(setup)
        if "turns" in needs_of(method):
            setup.require_summed_rewards(method, "the turns' rewards do not add up to a sum of z-scores")
    shapers = [*setup.methods, *(reward.method for reward in reward_funcs if isinstance(reward, VANEReward))]
    for method in shapers if setup.scale_rewards == "group" and not setup.normalizes_rewards else ():
        if overrides(method, "shape_rewards") and method.acts_on_level_groups and method.reads_rewards:
            warnings.warn(
                f"{name_of(method)} shapes the rewards of groups whose rewards are equal. With "
                'scale_rewards="group", dividing by such a group\'s std cancels the size of its term, so the term gets '
                'advantages of full size even where every answer is wrong. Set scale_rewards="none".',
                stacklevel=4,
            )


def has_rotary_positions(model_config: Any) -> bool:
    """If so, more padding on the left leaves a rollout's log-probs as they are."""
    return bool(getattr(model_config.get_text_config(), "rope_parameters", None))


def normalizes_rewards(args: GRPOConfig) -> bool:
    return bool(getattr(args, "multi_objective_aggregation", None) == "normalize_then_sum")


def _check_scaling(args: GRPOConfig, stack: MethodStack) -> None:
    setting = "multi_objective_aggregation" if normalizes_rewards(args) else "scale_rewards"
    for method in filter(sources_of, [*stack.reward_shapers, *stack.defining("rollouts_to_keep")]):
        if normalizes_rewards(args) or args.scale_rewards == "batch":
            raise InputError(
                f'{setting}="{getattr(args, setting)}" divides by the std of the whole batch, so {name_of(method)} '
                "would also change the advantages outside its sources. Leave it at its default."
            )
    for method in stack.defining("compute_advantages"):
        if not method.reads_rewards and (normalizes_rewards(args) or args.scale_rewards == "batch"):
            raise InputError(
                f'{setting}="{getattr(args, setting)}" has no meaning with {name_of(method)}, whose advantages '
                "do not come from the rewards. Leave it at its default."
            )


def checked_scoring(args: Any, stack: MethodStack, rewards: Mapping[str, Any], weights: Mapping[str, float]) -> Scoring:
    """How the run's rewards, by their logged names, are summed and judge correctness."""
    roles = roles_of(rewards.values(), rewards)
    named, threshold = (shaping_setting(args, key) for key in ("correctness_reward", "correct_threshold"))
    correctness = find_correctness(weights, roles, named, threshold)
    if correctness and correctness.is_exclusive and _surely_overlap([rewards[name] for name in correctness.rewards]):
        correctness = None
    needed_by = [name_of(method) for method in stack.methods if "correct" in needs_of(method)]
    if shaping_setting(args, "dynamic_sampling") and known_correctness_rewards(weights, roles):
        needed_by.append("dynamic_sampling")
    if needed_by and correctness is None:
        raise unknown_correctness(needed_by[0], list(weights))
    used = (*(correctness.rewards if correctness else ()), no_reward.__name__)
    for method in stack.methods:
        if method.reads_rewards or isinstance(method, _ADD_OTHER_REWARDS):
            continue
        unused = [name for name, weight in weights.items() if weight and name not in used]
        if unused := [name for name in unused if overlap(attribute_of(rewards[name], SOURCES), sources_of(method))]:
            warnings.warn(
                f"{name_of(method)} does not read the summed reward, so {', '.join(unused)} is logged but not "
                "trained on. Give it a weight of 0 if that is meant.",
                stacklevel=3,
            )
    scaling = getattr(args, "scale_rewards", "group")  # the async trainer has no other
    return Scoring(weights, scaling, normalizes_rewards(args), correctness, roles, next(iter(needed_by), None))


def _surely_overlap(rewards: Sequence[Any]) -> bool:
    """Our correctness rewards read one gold, so on a shared source they score the same rollouts. Others may not."""
    ours = [reward for reward in rewards if attribute_of(reward, "answer_kind")]
    ours = [reward for reward in ours if getattr(reward, "func", reward).__module__.startswith("trl_shaping.")]
    return any(overlap(*(attribute_of(reward, SOURCES) for reward in pair)) for pair in combinations(ours, 2))


def judges_by_correctness(args: GRPOConfig, scoring: Scoring) -> bool:
    """For dynamic sampling. A lone reward of the user's may be graded, and then any difference in it is a signal."""
    is_chosen = shaping_setting(args, "correctness_reward") or known_correctness_rewards(scoring.weights, scoring.roles)
    return bool(scoring.correctness and (is_chosen or scoring.correctness.threshold != DEFAULT_THRESHOLD))


def listed_sources(args: Any, dataset: Any) -> list[str] | None:
    """None if the run has no sources, or if the data is a stream."""
    column = shaping_setting(args, "source_column")
    return sorted(map(str, dataset.unique(column))) if column and hasattr(dataset, "unique") else None


def check_sources(args: Any, methods: Sequence[ShapingMethod], reward_funcs: Sequence[Any], dataset: Any) -> None:
    """Refuse a source that a method or a reward names, but the data lacks."""
    column = shaping_setting(args, "source_column")
    limits = [(name_of(method), sources_of(method)) for method in methods]
    limits += [(reward_name(reward), attribute_of(reward, SOURCES)) for reward in reward_funcs]
    if column and getattr(dataset, "column_names", None):
        require_column([column], dataset.column_names, "source_column")
    known = listed_sources(args, dataset)
    for name, sources in limits:
        if sources and not column:
            raise InputError(f"{name} has sources, but no source_column says which source a row has.")
        for source in sorted(sources or ()) if known else ():
            require_known(f"source of {name}:", source, known or ())


def check_model_settings(args: GRPOConfig, stack: MethodStack, model_config: Any, has_aux_loss: bool) -> None:
    """The checks that need the model."""
    per_micro_batch = {
        "an entropy bonus": args.entropy_coef != 0 or args.use_adaptive_entropy,
        "a router's auxiliary loss": has_aux_loss,
        'loss_type "bnpo" over several micro-batches': args.loss_type == "bnpo" and args.steps_per_generation > 1,
    }
    for method in stack.defining("rollouts_to_keep"):
        for term in (term for term, is_on in per_micro_batch.items() if is_on):
            raise InputError(
                f"{name_of(method)} takes rollouts out of the loss, which has no meaning with {term}: that is a "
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


def _check_loss(args: GRPOConfig, method: ShapingMethod, kind: str, allowed: Mapping[str, tuple[object, ...]]) -> None:
    for name, values in allowed.items():
        if getattr(args, name) not in values:
            raise InputError(
                f"{name}={getattr(args, name)!r} has no meaning with {name_of(method)}'s {kind} advantages. "
                f"Use {' or '.join(map(repr, values))}."
            )


def check_parallelism(accelerator: Any) -> None:
    config = accelerator.parallelism_config
    if config is not None and config.non_data_parallel_size > 1:
        raise InputError(
            "Tensor, context and sequence parallelism give several ranks the same prompts, so the ranks' batches are "
            "not whole groups. Use DDP, FSDP or DeepSpeed ZeRO. vllm_tensor_parallel_size is not affected."
        )


def _warn_if_unused(kind: type[ShapingMethod], args: GRPOConfig, methods: Sequence[ShapingMethod]) -> None:
    name, in_use = kind.__name__, next((method for method in methods if isinstance(method, kind)), None)
    given = config_settings(kind, args)
    unused = [f"{name.lower()}_{key}" for key, value in given.items() if getattr(in_use, key, None) != value]
    if unused:
        reason = f"{name} is not among the methods" if in_use is None else f"the {name} object has its own settings"
        warnings.warn(f"Not used, because {reason}: {', '.join(unused)}.", stacklevel=5)
