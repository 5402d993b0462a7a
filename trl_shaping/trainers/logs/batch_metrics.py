"""Our metrics, in the lists that TRL averages at each log."""

from collections import defaultdict, deque
from collections.abc import MutableMapping

import torch
from torch import Tensor

from ..._utils.ranks import gather
from ...functional import has_signal
from ...methods import Groups, Tokens
from ...methods.engine.metrics import changes_from_plain
from ...rollouts.groups import Shaped
from ...rollouts.record import Sampled

Metrics = MutableMapping[str, list[float]]


def add_batch_metrics(metrics: Metrics, groups: Groups) -> None:
    for name, value in groups.metrics.items():
        metrics[name].append(value)
    largest = metrics["shaping/max_advantage"]
    # TRL logs a list's mean, so the list keeps only its largest entry.
    largest[:] = [max(largest)]


def correct_trl_metrics(metrics: Metrics, logged_advantages: deque[float], sampled: Sampled, shaped: Shaped) -> None:
    """TRL has logged the advantages that it would have trained on. Its table of completions shows the last round."""
    last_round = sampled.spread(shaped.advantages, 0)[-len(sampled.trained) :]
    for _ in range(min(len(logged_advantages), last_round.numel())):
        logged_advantages.pop()
    logged_advantages.extend(last_round.flatten().tolist())
    # After several rounds, TRL's figure covers every sampled group and stays as it is.
    if len(sampled.rounds) == 1:
        pools = shaped.rewards.reshape(1, -1) if sampled.groups.scale_rewards == "batch" else shaped.rewards
        metrics["frac_reward_zero_std"][-1] = (~has_signal(pools)).to(torch.float32).mean().item()


class TokenMetrics:
    """Means over all ranks' tokens of a step. TRL sorts micro-batches by length, so a mean of their means is skewed."""

    def __init__(self) -> None:
        self._sums: list[tuple[str, tuple[float, int]]] = []

    def add(self, tokens: Tokens, advantages: Tensor) -> None:
        """Adds what the method logged, and the changes from plain GRPO."""
        # A micro-batch that the user made by hand has no values of its rollouts.
        if not tokens.rollout:
            return
        changes = changes_from_plain(tokens.rollout["plain_advantage"].expand_as(advantages), advantages)
        for name, values in changes.items():
            tokens.log(name, values.where(~tokens.rollout["reward"].isnan(), torch.nan))
        self._sums += tokens.metrics.items()

    def end_step(self, metrics: Metrics) -> None:
        """Every rank must call this."""
        amounts: dict[str, float] = defaultdict(float)
        counts: dict[str, int] = defaultdict(int)
        for name, (amount, count) in gather(self._sums):
            amounts[name] += amount
            counts[name] += count
        self._sums = []
        for name, count in counts.items():
            if count:
                metrics[name].append(amounts[name] / count)
