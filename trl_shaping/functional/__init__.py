"""The equations, on tensors shaped [groups, group_size] and on any device.

A NaN reward marks an unscored rollout, which is left out of every statistic. Results are float32, or float64 for
float64 input.
"""

from .ears import aggregate_heads, ears_advantages, ears_alpha, ears_weights, top_k_entropy
from .groups import grpo_advantages, has_signal
from .measures import effective_answer_sets, inverted_groups
from .vane import reward_divergence, semantic_novelty, solution_sparsity, vane_rewards

__all__ = [
    "aggregate_heads",
    "ears_advantages",
    "ears_alpha",
    "ears_weights",
    "effective_answer_sets",
    "grpo_advantages",
    "has_signal",
    "inverted_groups",
    "reward_divergence",
    "semantic_novelty",
    "solution_sparsity",
    "top_k_entropy",
    "vane_rewards",
]
