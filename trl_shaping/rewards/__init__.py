"""Reward functions with TRL's signature, for string and chat completions."""

from .composing import compose
from .formats import json_schema_reward, regex_reward
from .grouped import group_reward
from .inputs import completion_texts
from .judge import JudgeReward
from .process import GatedProcessReward
from .turn_rewards import TurnRewards
from .vane import VANEReward, vane_math_reward, vane_set_reward
from .verifiable import exact_set_reward, math_correctness_reward, set_correctness_reward, think_answer_format_reward

__all__ = [
    "GatedProcessReward",
    "JudgeReward",
    "TurnRewards",
    "VANEReward",
    "completion_texts",
    "compose",
    "exact_set_reward",
    "group_reward",
    "json_schema_reward",
    "math_correctness_reward",
    "regex_reward",
    "set_correctness_reward",
    "think_answer_format_reward",
    "vane_math_reward",
    "vane_set_reward",
]
