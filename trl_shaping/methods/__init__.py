"""Shaping methods: plain objects that map whole groups to rewards or advantages, and know no trainer."""

from ..rollouts.groups import Groups, Turn
from .base import Setup, ShapingMethod, Tokens
from .baselines import ClipCov, EntAdv, KLCov
from .count_bonus import CountBonus
from .distill import Distill
from .ears import EARS
from .engine.applying import apply_methods
from .explore import Explore
from .gigpo import GiGPO
from .length_penalty import LengthPenalty
from .live_tokens import LiveTokens
from .majority_vote import MajorityVote
from .maxrl import MaxRL
from .ngrpo import NGRPO
from .pass_at_k import PassAtK
from .pods import PODS
from .registry import build_method
from .repeat_penalty import RepeatPenalty
from .unlikeliness import Unlikeliness
from .vane import VANE
from .weighted_reinforce import WeightedReinforce
from .zvp import ZVP

__all__ = [
    "EARS",
    "NGRPO",
    "PODS",
    "VANE",
    "ZVP",
    "ClipCov",
    "CountBonus",
    "Distill",
    "EntAdv",
    "Explore",
    "GiGPO",
    "Groups",
    "KLCov",
    "LengthPenalty",
    "LiveTokens",
    "MajorityVote",
    "MaxRL",
    "PassAtK",
    "RepeatPenalty",
    "Setup",
    "ShapingMethod",
    "Tokens",
    "Turn",
    "Unlikeliness",
    "WeightedReinforce",
    "apply_methods",
    "build_method",
]
