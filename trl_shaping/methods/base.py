"""What a method may define, and what it is told about the run and about a micro-batch."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from .._utils.errors import InputError
from ..embeddings import DEFAULT_EMBEDDING_MODEL, Embedder
from ..functional import grpo_advantages
from ..rollouts.groups import Groups

if TYPE_CHECKING:
    from trl import GRPOConfig


@dataclass(frozen=True, kw_only=True)
class Setup:
    """What `ShapingMethod.check` is told about a run before it starts.

    Attributes:
        group_size: TRL's `num_generations`.
        scale_rewards: TRL's setting of that name.
        micro_batch_size: TRL's `per_device_train_batch_size`, if it is known.
        is_on_policy: Each rollout serves one update.
        loss_type: TRL's setting of that name.
        beta: TRL's KL weight.
        normalizes_rewards: With TRL's "normalize_then_sum", `groups.rewards` is a weighted sum of z-scores.
        methods: All methods of the run, in order.
    """

    group_size: int
    scale_rewards: str
    micro_batch_size: int | None = None
    is_on_policy: bool = False
    loss_type: str = "dapo"
    beta: float = 0.0
    normalizes_rewards: bool = False
    methods: tuple["ShapingMethod", ...] = ()

    def require_summed_rewards(self, method: "ShapingMethod", reason: str) -> None:
        """Refuse "normalize_then_sum" for this method. `reason` completes "because"."""
        if self.normalizes_rewards:
            raise InputError(
                f'multi_objective_aggregation="normalize_then_sum" has no meaning with {method.__class__.__name__}, '
                f'because {reason}. Use "sum_then_normalize".'
            )


@dataclass(frozen=True, kw_only=True)
class Tokens:
    """One micro-batch of this rank during the update. Tensors are detached, and shaped [rollouts, tokens].

    Attributes:
        advantages: Each rollout's advantage, or each turn's, repeated along its tokens.
        old_logps: The log-probs under the policy that sampled the rollouts.
        entropies: Over the whole vocabulary.
        mask: True for the tokens that the loss counts.
        is_clipped: True where the ratio's clip takes the gradient away.
        generator: On the CPU, and seeded by the run's seed, the micro-batch and the rank.
        rollout: Values of each token's rollout, shaped [rollouts, 1] and named as in the rollout log: "reward",
            "rewards/<name>", "plain_advantage", the signals that were collected, and whatever a method has recorded.
        logps: The log-probs under the policy as it is now.
        ids: The tokens.
        turns: Each token's turn, counted from 0.
        teacher_logps: The teacher's log-probs at the sampling temperature, if a method `needs` "teacher".
        metrics: For each name that was given to `log`, a sum and a count.
    """

    advantages: Tensor
    logps: Tensor
    old_logps: Tensor
    entropies: Tensor
    mask: Tensor
    is_clipped: Tensor
    generator: torch.Generator
    rollout: Mapping[str, Tensor] = field(default_factory=dict)
    ids: Tensor | None = None
    turns: Tensor | None = None
    teacher_logps: Tensor | None = None
    metrics: dict[str, tuple[float, int]] = field(default_factory=dict)

    def log(self, name: str, values: Tensor | float) -> None:
        """Report the mean of `values` beside TRL's metrics. NaNs and tokens outside `mask` are left out."""
        values = torch.as_tensor(values).detach().float()
        if values.shape == self.mask.shape:
            values = values[self.mask.to(values.device)]
        self.metrics[name] = (values.nansum().item(), int((~values.isnan()).sum()))


class ShapingMethod:
    """The base of every shaping method. A subclass overrides any of the six hooks, and lists its signals in `needs`.

    The hooks run in this order: `shape_rewards`, `rollouts_to_keep`, `compute_advantages`, `shape_advantages`,
    `turn_advantages` and `token_advantages`.

    Attributes:
        top_k: The k of the "uncertainty" signal.
        embedding_model: What makes the "embeddings" signal: a sentence-transformers name or model, "policy", or a
            function from a list of texts to their vectors.
        embedding_device: Where a model given by name runs. By default, on each rank's own device.
        embedding_dtype: Its dtype. By default as saved.
        clips_ratio: If false, a method with `token_advantages` trains without the clip on the probability ratio.
        acts_on_level_groups: The method gives a gradient also where all rewards are equal, so dynamic sampling keeps
            those groups. Override `live_groups` to say which of them.
        reads_rewards: If false, the method's rewards or advantages do not depend on `groups.rewards`, and a method
            that would shape those in vain is refused.
    """

    top_k: int = 20
    embedding_model: str | Embedder = DEFAULT_EMBEDDING_MODEL
    embedding_device: str | torch.device | None = None
    embedding_dtype: str | torch.dtype = "auto"
    clips_ratio: bool = True
    acts_on_level_groups: bool = False
    reads_rewards: bool = True

    @property
    def needs(self) -> Collection[str]:
        """The signals to collect. A subclass may set a plain attribute.

        They are "correct", "uncertainty", "logprobs", "answers", "embeddings", "lengths", "texts", "prompts", "turns"
        and "teacher". For the last, the method's attribute `teacher` names the model, as `Distill`'s does.
        """
        return ()

    def _needs_nothing_at(self, step: int, total_steps: int) -> bool:
        return False

    def trl_settings(self, args: "GRPOConfig") -> "GRPOConfig":
        """The trainer's config as the method needs it. `args` is a shallow copy, whose attributes it may set."""
        return args

    def check(self, setup: Setup) -> None:
        """Raise or warn about a run that does not suit the method."""

    def groups_to_shape(self, rewards: Tensor) -> Tensor:
        """For each group, whether the method does anything there.

        Answers and embeddings are zeros in groups that no method wants.
        """
        return torch.ones(len(rewards), dtype=torch.bool)

    def live_groups(self, groups: Groups, live: Tensor) -> Tensor:
        """For each group, whether dynamic sampling keeps it, given the verdict so far. It must change no state."""
        return live | (groups.scored.any(1) & self.acts_on_level_groups)

    def shape_rewards(self, groups: Groups) -> Tensor:
        """The rewards that take the place of `groups.rewards`."""
        return groups.rewards

    def rollouts_to_keep(self, groups: Groups) -> Tensor:
        """False for rollouts to leave out of the loss and its denominator. Later hooks see them as unscored."""
        return torch.ones_like(groups.rewards, dtype=torch.bool)

    def compute_advantages(self, groups: Groups) -> Tensor:
        """The advantages, from rewards that every method has already shaped."""
        return grpo_advantages(groups.rewards, groups.scale_rewards)

    def shape_advantages(self, groups: Groups, advantages: Tensor) -> Tensor:
        """The advantages that take the place of `advantages`."""
        return advantages

    def turn_advantages(self, groups: Groups, advantages: Tensor) -> Tensor:
        """Takes and returns [groups, group_size, most turns], which start as each rollout's advantage."""
        return advantages

    def token_advantages(self, tokens: Tokens) -> Tensor:
        """The advantage of each token, which takes the place of its rollout's in TRL's loss."""
        return tokens.advantages

    def state_dict(self) -> dict[str, Any]:
        """What each checkpoint saves: numbers, strings, tensors, arrays, and Python's containers of them."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Carry on from what `state_dict` gave."""
