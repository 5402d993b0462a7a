"""What a trainer's arguments ask for, worked out before a model loads. Both trainers start here."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from trl import GRPOConfig

from .._utils.errors import InputError
from ..answers.identity import AnswerExtractor, AnswerReader, answer_reader
from ..methods.engine.entries import MethodEntry
from ..methods.engine.stack import MethodStack
from ..methods.registry import MethodChoice, describe, method_entry
from ..rewards.attributes import answer_kind
from ..rewards.entries import RewardEntry, gate_places, no_reward
from ..rewards.from_config import entry_weights, reward_entries
from ..rollouts.correctness import Correctness
from ..rollouts.groups import Groups
from ..runs.history import reward_metric
from .configs import shaping_setting


@dataclass(frozen=True)
class ShapingPlan:
    """The methods, the rewards and the reader of answers.

    Attributes:
        methods: All that were asked for. `stack` has only those that shape something.
        rewards: As the user gave them, before TRL has loaded, named or added any.
        gates: For the place of each gated reward, that of its gate.
    """

    methods: list[MethodEntry]
    stack: MethodStack
    rewards: list[RewardEntry]
    gates: dict[int, int]
    read_answer: AnswerReader

    @property
    def functions(self) -> list[Any]:
        """The `reward_funcs` to give to TRL."""
        return [entry.function for entry in self.rewards]

    @property
    def weights(self) -> list[float] | None:
        """None unless the entries give them."""
        return entry_weights(self.rewards)

    def rewards_in(
        self, functions: Sequence[object], names: Sequence[str], weights: Sequence[float]
    ) -> list[RewardEntry]:
        """The entries as TRL has them now. It adds an environment's reward last, and a callback may change any."""
        entries = []
        for place, (function, name, weight) in enumerate(zip(functions, names, weights, strict=True)):
            given = self.rewards[place] if place < len(self.rewards) else RewardEntry(function, name)
            entries.append(replace(given, function=function, name=name, weight=weight))
        return entries

    def details(self, rewards: Sequence[RewardEntry], correctness: Correctness | None) -> dict[str, Any]:
        """What run.json says of the run's shaping."""
        methods = [describe(entry.method, entry.sources) for entry in self.stack.entries]
        judges = correctness.rewards if correctness else None
        return {"methods": methods, "reward_weights": weights_of(rewards), "correctness_reward": judges}


def plan_shaping(
    args: GRPOConfig,
    methods: Sequence[MethodChoice] | None,
    reward_funcs: object,
    answer_extractor: str | AnswerExtractor | None,
    preset_methods: Sequence[str] = (),
) -> ShapingPlan:
    if not isinstance(methods, Sequence | None) or isinstance(methods, str):
        raise InputError(f"methods must be a list of ShapingMethod objects or their names, but got {methods!r}.")
    entries = [method_entry(choice, args) for choice in (*preset_methods, *(methods or ()))]
    stack = MethodStack(entries)
    rewards = reward_entries(reward_funcs)
    if not rewards and stack.needs_no_reward:
        rewards = reward_entries(no_reward)
    if entry_weights(rewards) and getattr(args, "reward_weights", None):
        raise InputError("Weights are given both in reward_funcs and as reward_weights. Keep one of the two.")
    extractor = answer_extractor or shaping_setting(args, "answer_extractor")
    if extractor == "auto":
        extractor = answer_kind(entry.function for entry in rewards)
    return ShapingPlan(entries, stack, rewards, gate_places(rewards), answer_reader(extractor))


def weights_of(rewards: Sequence[RewardEntry]) -> dict[str, float]:
    return {entry.name: 1.0 if entry.weight is None else entry.weight for entry in rewards}


def log_weights(rewards: Sequence[RewardEntry], groups: Groups) -> None:
    """The metrics alone then show what each step was trained on."""
    for name, weight in weights_of(rewards).items():
        groups.log(reward_metric(name, "weight"), weight)
