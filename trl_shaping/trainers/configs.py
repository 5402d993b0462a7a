"""The trainers' configs. A checkpoint's `training_args.bin` refers to these classes by this module's name."""

import math
from dataclasses import dataclass
from typing import Any

from trl import GRPOConfig

from .._utils.errors import InputError, require_positive
from .._utils.settings import setting
from .._utils.yaml_text import inline_list
from ..embeddings import DEFAULT_EMBEDDING_MODEL
from ..methods import EARS, VANE
from ..methods.registry import method_entry
from ..rollouts.correctness import DEFAULT_THRESHOLD
from .checks.pairing import ShapingSettings


@dataclass
class ShapedGRPOConfig(ShapingSettings, GRPOConfig):
    """The settings that all shaping methods share. It also takes every setting of TRL's `GRPOConfig`.

    Args:
        answer_extractor: How to tell answers apart: "choices", "math", "actions", or the dotted path of a
            function from a completion's text to its answer. "auto" follows the rewards, and failing that the gold.
        correctness_reward: The logged name of the reward that says whether a rollout is correct, or a list, of which
            the first with a value judges. By default the correctness rewards in use, or else the only reward.
        correct_threshold: A rollout is correct if that reward is at least this.
        dynamic_sampling: Replace groups that have no signal with groups of new prompts.
        dynamic_sampling_rounds: With dynamic sampling, generate at most this many batches to fill one.
        skip_zero_advantage: Make no pass for rollouts whose advantage is 0, where that gives the same gradient.
        share_prompts: Pack rollouts with no padding and each prompt once, where that is exact. By default it follows
            `skip_zero_advantage`.
        log_rollouts: Save each training rollout in `output_dir/rollouts`, for `replay`, `diagnose` and the report.
        log_rollouts_steps: Log the rollouts once in this many steps.
        log_uncertainty: Log each rollout's uncertainty and log-prob also where no method needs them, so that EARS and
            `Unlikeliness` can be replayed later.
        source_column: The column that says where a row came from. Rewards and methods may then have `sources`.
        diagnose_while_training: Log one line when a trouble first shows in the metrics, as `DiagnosisCallback` does.
    """

    answer_extractor: str = setting(
        "auto",
        "How to tell answers apart: 'choices', 'math', 'actions' for an agent's tool calls, or the dotted path of a "
        "function from a completion's text to its answer. 'auto' follows the rewards, and failing that the gold.",
    )
    correctness_reward: str | None = setting(
        None,
        "The logged name of the reward that says whether a rollout is correct, or a list such as '[a, b]', whose first "
        "with a value judges. By default the correctness rewards that are in use, or else the only reward.",
    )
    correct_threshold: float = setting(DEFAULT_THRESHOLD, "A rollout is correct if that reward is at least this.")
    dynamic_sampling: bool = setting(False, "Replace groups that have no signal with groups of new prompts.")
    dynamic_sampling_rounds: int = setting(3, "With dynamic_sampling, generate at most this many batches to fill one.")
    skip_zero_advantage: bool = setting(
        True, "Make no forward or backward pass for rollouts with advantage 0, where that gives the same gradient."
    )
    share_prompts: bool | None = setting(
        None,
        "Pack rollouts with no padding and each prompt once, where that is exact. By default as skip_zero_advantage.",
        nargs="?",
        const=True,
    )
    log_rollouts: bool = setting(False, "Save each training rollout, with its advantage, in output_dir/rollouts.")
    log_rollouts_steps: int = setting(1, "Log the rollouts once in this many steps.")
    log_uncertainty: bool = setting(
        False,
        "Log each rollout's uncertainty and log-prob also where no method needs them, for replaying other methods.",
    )
    source_column: str | None = setting(None, "The column that says where a row came from, for `sources` and metrics.")
    diagnose_while_training: bool = setting(True, "Log one line when a trouble first shows in the metrics.")

    def __post_init__(self) -> None:
        require_positive(
            int, log_rollouts_steps=self.log_rollouts_steps, dynamic_sampling_rounds=self.dynamic_sampling_rounds
        )
        self.correctness_reward = inline_list(self.correctness_reward)
        if not math.isfinite(self.correct_threshold):
            raise InputError(f"correct_threshold must be a finite number, but got {self.correct_threshold}.")
        # With this default, `skip_zero_advantage=False` alone gives TRL's weights bit for bit.
        if self.share_prompts is None:
            self.share_prompts = self.skip_zero_advantage
        super().__post_init__()


@dataclass
class EARSConfig(ShapedGRPOConfig):
    """The settings of `EARSTrainer`. It also takes every setting of `ShapedGRPOConfig` and of TRL's `GRPOConfig`.

    EARS weights a group's baseline and scale towards its most uncertain rollouts, and fades that out during training.

    Args:
        ears_alpha: α₀, which says how strongly the weights favour uncertain rollouts at step 0.
        ears_decay: γ. α reaches 0 after 1/γ of the run. 0 keeps α constant, and infinity makes it 0 from the start.
        ears_top_k: How many of the likeliest tokens a token's entropy is taken over. The paper gives no number, and 20
            is the most that vLLM returns by default.
        ears_unbiased_std: Divide the weighted variance by 1 - Σw², so that α = 0 gives TRL's advantage.
        ears_max_advantage: Clip the advantages to plus or minus this. By default the limit is 10 if they are divided
            by the std, and there is none otherwise. Infinity lifts the limit.

    Examples:
        >>> args = EARSConfig(output_dir="runs/ears", num_generations=8, ears_alpha=0.25)
    """

    _trainer_name = "EARSTrainer"
    _names_a_method = True

    ears_alpha: float = setting(EARS.alpha, "How strongly the weights favour uncertain rollouts at step 0.")
    ears_decay: float = setting(
        EARS.decay, "Alpha reaches 0 after 1/decay of the run. 0 keeps it constant, and inf makes it 0 from the start."
    )
    ears_top_k: int = setting(EARS.top_k, "How many of the likeliest tokens a token's entropy is taken over.")
    ears_unbiased_std: bool = setting(
        EARS.unbiased_std, "Correct the weighted variance for its sample size, so that alpha 0 gives TRL's advantage."
    )
    ears_max_advantage: float | None = setting(
        EARS.max_advantage, "Clip advantages to plus or minus this. By default 10 if they are scaled. inf lifts it."
    )

    def __post_init__(self) -> None:
        # Building the method checks its settings.
        method_entry(EARS, self)
        super().__post_init__()


@dataclass
class VANEConfig(ShapedGRPOConfig):
    """The settings of `VANETrainer`. It also takes every setting of `ShapedGRPOConfig` and of TRL's `GRPOConfig`.

    VANE adds a bonus to novel rollouts that beat their group's mean reward, and a penalty to novel ones below it.

    Args:
        vane_outcome: How outcome novelty is scored: "sss" by how rare the final answer is, or "rsd" by how far the
            reward is from the group's mean. A group with no readable answer always gets "rsd".
        vane_balance: λ, the weight of outcome novelty. Semantic novelty has the rest, so at 1 no embedder is loaded.
        vane_intensity: β, the size of the novelty term beside the reward. It is not TRL's `beta`, the KL weight.
        vane_errors: What novelty does to a rollout below the mean: "penalize" it, "ignore" it, or "reward" it.
        vane_clamp_novelty: Floor the mixed score at 0, so that a wrong answer cannot overtake a right one.
        vane_embedding_model: A sentence-transformers model, or "policy" for the policy's own hidden states.
        vane_embedding_device: Where the embedder runs. By default it runs on each rank's own device.
        vane_embedding_dtype: The embedder's dtype: "auto" for as saved, "float32", "bfloat16" or "float16".

    Examples:
        >>> args = VANEConfig(output_dir="runs/vane", num_generations=8, vane_embedding_model="policy")
    """

    _trainer_name = "VANETrainer"
    _names_a_method = True

    vane_outcome: str = setting(
        VANE.outcome, "Outcome novelty: 'sss' for how rare the answer is, or 'rsd' for how far out the reward is."
    )
    vane_balance: float = setting(VANE.balance, "The weight of outcome novelty. Semantic novelty has the rest.")
    vane_intensity: float = setting(VANE.intensity, "The size of the novelty term beside the reward.")
    vane_errors: str = setting(
        VANE.errors, "What novelty does to a below-mean rollout: 'penalize', 'ignore' or 'reward'."
    )
    vane_clamp_novelty: bool = setting(VANE.clamp_novelty, "Floor the hybrid novelty score at 0.")
    vane_embedding_model: str = setting(
        DEFAULT_EMBEDDING_MODEL, "A sentence-transformers model, or 'policy' for the policy's own hidden states."
    )
    vane_embedding_device: str | None = setting(None, "Where the embedder runs. By default, on each rank's own device.")
    vane_embedding_dtype: str = setting(
        VANE.embedding_dtype, "The embedder's dtype: 'auto' for as saved, 'float32', 'bfloat16' or 'float16'."
    )

    def __post_init__(self) -> None:
        # Building the method checks its settings.
        method_entry(VANE, self)
        super().__post_init__()


@dataclass
class AllMethodsConfig(EARSConfig, VANEConfig):
    """The config of the `train` job, which chooses its methods by name and so takes the keys of all."""

    log_rollouts: bool = setting(True, "Save each training rollout, with its advantage, in output_dir/rollouts.")


def shaping_setting(args: GRPOConfig | None, name: str) -> Any:
    """A setting of `EARSConfig` or of its base, or the default if `args` is a plain `GRPOConfig`."""
    return getattr(args, name, getattr(EARSConfig, name))
