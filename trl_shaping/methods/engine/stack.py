"""Running several methods as one."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import combinations
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ..._utils.errors import InputError, require_known
from ..._utils.names import numbered
from ...embeddings import POLICY, Embedder, as_embedder
from ...functional import has_signal
from ...rollouts.groups import Groups, Shaped, plain_advantages
from ...rollouts.signals import SIGNAL_NAMES, TEACHER
from ..base import ShapingMethod, Tokens
from ..grpo import GRPO
from .entries import MethodEntry, names_of
from .hooks import HOOKS, run_hook, run_mask_hook, run_token_hook, run_turn_hook

if TYPE_CHECKING:
    from trl import GRPOConfig


class MethodStack:
    """Methods in order. At most one computes a group's advantages, and at most one those of tokens.

    Attributes:
        entries: The methods that do more than adjust TRL's settings.
    """

    def __init__(self, entries: Sequence[MethodEntry]) -> None:
        for entry in entries:
            _check_definition(entry)
        self.entries = [entry for entry in entries if _acts(entry)]
        self.needs = frozenset(signal for entry in self.entries for signal in entry.needs)
        self.reward_shapers = self.defining("shape_rewards")
        self.turn_methods = self.defining("turn_advantages")
        self._advantage_methods = self.defining("compute_advantages")
        for one, other in combinations(self._advantage_methods, 2):
            if one.overlaps(other):
                raise InputError(f"{one.name} and {other.name} each compute advantages. Keep one.")
        token_methods = self.defining("token_advantages")
        if len(token_methods) > 1:
            raise InputError(f"{names_of(token_methods)} each compute per-token advantages. Keep one.")
        self.token_method = token_methods[0] if token_methods else None
        self.teacher = self._shared_setting(TEACHER, "teacher")
        self.teacher_model: str | None = self._shared_setting(TEACHER, "teacher_model")
        self.top_k: int | None = self._shared_setting("uncertainty", "top_k")
        self.embedding_model = self._shared_setting("embeddings", "embedding_model")
        self._embedding_device = self._shared_setting("embeddings", "embedding_device")
        self._embedding_dtype = self._shared_setting("embeddings", "embedding_dtype")
        self._check_rewards_are_read()

    @property
    def methods(self) -> tuple[ShapingMethod, ...]:
        return tuple(entry.method for entry in self.entries)

    def defining(self, hook: str) -> list[MethodEntry]:
        return [entry for entry in self.entries if entry.overrides(hook)]

    @property
    def needs_no_reward(self) -> bool:
        """Whether the run can do without a reward function."""
        return TEACHER in self.needs or any(not entry.method.reads_rewards for entry in self.reward_shapers)

    def load_embedder(self, rank_device: torch.device | None) -> Embedder | None:
        """None if no method needs embeddings, or if they are the policy's."""
        if self.embedding_model in (None, POLICY):
            return None
        return as_embedder(self.embedding_model, self._embedding_device or rank_device, self._embedding_dtype)

    def needs_at(self, step: int, total_steps: int) -> frozenset[str]:
        needs: frozenset[str] = frozenset()
        for entry in self.entries:
            if not entry.method._needs_nothing_at(step, total_steps):
                needs |= entry.needs
        return needs

    def groups_to_shape(self, groups: Groups) -> Tensor:
        """Groups with unequal rewards, plus any that a method asks for, because an earlier method may break a tie."""
        wanted = has_signal(groups.rewards)
        for entry in self.entries:
            if entry.overrides("shape_rewards") or entry.needs & {"answers", "embeddings"}:
                seen = entry.seen_groups(groups.sources)
                seen = torch.ones_like(wanted) if seen is None else seen
                if seen.any():
                    wanted[seen] |= entry.method.groups_to_shape(groups.rewards[seen])
        return wanted

    def live_groups(self, groups: Groups, live: Tensor) -> Tensor:
        """For each group, whether it gives a gradient. The methods revise `live` in the order in which they act."""
        for entry in sorted(self.entries, key=_first_hook):
            live = run_mask_hook(entry, "live_groups", groups, live)
        if self.turn_methods:
            # This is a trial run, which must leave no trace in the methods' state or in the metrics.
            with self.state_restored():
                turns = self.turn_advantages(replace(groups, metrics={}, columns={}), torch.zeros_like(groups.rewards))
            live = live | (turns != 0).flatten(1).any(1)
        return live

    def run(self, groups: Groups, call: Callable[..., Tensor] | None = None) -> Shaped:
        """Runs every hook but the per-token one.

        Args:
            call: `call(hook, groups, ...)` runs the hook of that name, where a trainer has its own.
        """
        call = call or (lambda hook, *given: getattr(self, hook)(*given))
        rewards = call("shape_rewards", groups)
        groups = replace(groups, rewards=rewards)
        kept = torch.ones_like(rewards, dtype=torch.bool)
        for entry in self.defining("rollouts_to_keep"):
            kept = kept & run_mask_hook(entry, "rollouts_to_keep", groups)
            groups = groups._without(~kept)
        advantages = call("compute_advantages", groups)
        advantages = call("shape_advantages", groups, advantages)
        turn_advantages = self.turn_advantages(groups, advantages) if self.turn_methods else None
        return Shaped(rewards, kept, advantages, turn_advantages)

    def shape_rewards(self, groups: Groups) -> Tensor:
        for entry in self.reward_shapers:
            groups = replace(groups, rewards=run_hook(entry, "shape_rewards", groups))
        return groups.rewards

    def compute_advantages(self, groups: Groups) -> Tensor:
        advantages = plain_advantages(groups)
        for entry in self._advantage_methods:
            computed = run_hook(entry, "compute_advantages", groups)
            seen = entry.seen_groups(groups.sources)
            advantages = computed if seen is None else computed.where(seen[:, None], advantages)
        return advantages

    def shape_advantages(self, groups: Groups, advantages: Tensor) -> Tensor:
        for entry in self.defining("shape_advantages"):
            advantages = run_hook(entry, "shape_advantages", groups, advantages)
        return advantages

    def turn_advantages(self, groups: Groups, advantages: Tensor) -> Tensor:
        """Each turn's advantage, starting from its rollout's."""
        by_turn = advantages[..., None] * groups.require("turn_mask")
        for entry in self.turn_methods:
            by_turn = run_turn_hook(entry, groups, by_turn)
        return by_turn

    def token_advantages(self, tokens: Tokens) -> Tensor:
        assert self.token_method is not None
        return run_token_hook(self.token_method, tokens)

    @property
    def stateful(self) -> dict[str, ShapingMethod]:
        """The methods that have state, by their class's name. A second one of a class has the suffix `_2`."""
        entries = self.defining("state_dict")
        names = numbered(entry.name for entry in entries)
        return {name: entry.method for name, entry in zip(names, entries, strict=True)}

    def state_dict(self) -> dict[str, Any]:
        return {name: method.state_dict() for name, method in self.stateful.items()}

    def load_state_dict(self, states: Mapping[str, Any]) -> None:
        for name, method in self.stateful.items():
            if name in states:
                method.load_state_dict(states[name])

    @contextmanager
    def state_restored(self) -> Iterator[None]:
        before = copy.deepcopy(self.state_dict())
        try:
            yield
        finally:
            self.load_state_dict(before)

    def _shared_setting(self, signal: str, attribute: str) -> Any:
        values = [getattr(entry.method, attribute, None) for entry in self.entries if signal in entry.needs]
        if any(value != values[0] for value in values):
            raise InputError(f"Methods share one '{signal}' signal, but differ in {attribute}: {values}.")
        return values[0] if values else None

    def _check_rewards_are_read(self) -> None:
        in_order = [*self.reward_shapers, *self.defining("rollouts_to_keep"), *self._advantage_methods]
        for earlier, later in combinations(in_order, 2):
            if earlier is not later and earlier.overlaps(later) and not later.method.reads_rewards:
                raise InputError(
                    f"{earlier.name} has no meaning before {later.name}: it works on the rewards, and {later.name} "
                    "does not read them."
                )


def adjusted_settings(entries: Sequence[MethodEntry], args: "GRPOConfig | None") -> "GRPOConfig":
    """TRL's config after each method's `trl_settings`. The user's stays as it is, since another trainer may use it."""
    for entry in entries:
        if not entry.overrides("trl_settings"):
            continue
        if args is None:
            raise InputError(f"{entry.name} adjusts TRL's settings, but the trainer has no args.")
        args = entry.method.trl_settings(copy.copy(args))
        if args is None:
            raise InputError(f"{entry.name}.trl_settings must return the config.")
    return args


def _first_hook(entry: MethodEntry) -> int:
    for position, hook in enumerate(HOOKS):
        if entry.overrides(hook):
            return position
    return len(HOOKS)


def _acts(entry: MethodEntry) -> bool:
    """Whether it does more than adjust TRL's settings."""
    return entry.method.acts_on_level_groups or any(map(entry.overrides, (*HOOKS, "live_groups", "state_dict")))


def _check_definition(entry: MethodEntry) -> None:
    name = entry.name
    if not (isinstance(entry.method, GRPO) or any(map(entry.overrides, (*HOOKS, "live_groups", "trl_settings")))):
        raise InputError(
            f"{name} defines neither shape_rewards nor compute_advantages, nor shape_advantages, turn_advantages, "
            "token_advantages, rollouts_to_keep, live_groups or trl_settings."
        )
    if entry.overrides("state_dict") != entry.overrides("load_state_dict"):
        raise InputError(f"{name} must define both state_dict and load_state_dict, or its state is lost on a resume.")
    if entry.sources and (entry.overrides("trl_settings") or not entry.method.clips_ratio):
        raise InputError(f"{name} changes the loss for all rollouts, so it cannot have sources.")
    if TEACHER in entry.needs and getattr(entry.method, "teacher", None) is None:
        raise InputError(f"{name} needs a teacher: a model, its name, or the URL of a vLLM server.")
    for signal in entry.needs:
        require_known(f"signal in {name}.needs", signal, SIGNAL_NAMES)
