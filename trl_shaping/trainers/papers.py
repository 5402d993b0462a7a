"""A trainer for each paper."""

from .shaped import ShapedGRPOTrainer


class EARSTrainer(ShapedGRPOTrainer):
    """TRL's `GRPOTrainer` with EARS, which weights a group's baseline and scale towards its most uncertain rollouts.

    It takes the arguments of `ShapedGRPOTrainer`, and `args` is an `EARSConfig`. A plain `GRPOConfig` gives EARS's
    defaults. Any `methods` run beside EARS.

    Examples:
        >>> args = EARSConfig(output_dir="runs/ears", ears_alpha=0.5)
        >>> EARSTrainer("Qwen/Qwen2.5-7B", set_correctness_reward, args, load_task("mctaco")).train()
    """

    _preset_methods = ("ears",)


class VANETrainer(ShapedGRPOTrainer):
    """TRL's `GRPOTrainer` with VANE, which rewards novel right answers and penalises novel wrong ones.

    It takes the arguments of `ShapedGRPOTrainer`, and `args` is a `VANEConfig`. A plain `GRPOConfig` gives VANE's
    defaults. Any `methods` run beside VANE.

    Examples:
        >>> args = VANEConfig(output_dir="runs/vane", vane_balance=0.5)
        >>> VANETrainer("Qwen/Qwen2.5-Math-7B", math_correctness_reward, args, load_task("dapo_math")).train()
    """

    _preset_methods = ("vane",)
