"""Running several methods as one."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import combinations
from typing import Any

import torch
from torch import Tensor

from ..._utils.errors import InputError, require_known
from ..._utils.names import numbered
from ...embeddings import POLICY, Embedder, as_embedder
from ...functional import has_signal
from ...rollouts.groups import SIGNALS, TEACHER, Groups
from ..base import ShapingMethod, Tokens
from ..grpo import GRPO
from .hooks import HOOKS, name_of, overrides, run_hook, run_mask_hook, run_token_hook, run_turn_hook
from .metrics import plain_advantages
from .sources import in_sources, overlap, sources_of


@dataclass(frozen=True)
class Shaped:
    """What the methods made of a batch. `kept` is false for rollouts that leave the loss.

    `turn_advantages` take the place of `advantages` in the loss, if a method gives them.
    """

    rewards: Tensor
    kept: Tensor
    advantages: Tensor
    turn_advantages: Tensor | None = None


class MethodStack:
    """Methods in order. At most one computes a group's advantages, and at most one those of tokens."""

    def __init__(self, methods: Sequence[ShapingMethod]) -> None:
        for method in methods:
            _check_definition(method)
        self.methods = [method for method in methods if _acts(method)]
        self.needs = frozenset(signal for method in self.methods for signal in needs_of(method))
        self.reward_shapers = self.defining("shape_rewards")
        self._advantage_methods = self.defining("compute_advantages")
        for one, other in combinations(self._advantage_methods, 2):
            if overlap(sources_of(one), sources_of(other)):
                raise InputError(f"{name_of(one)} and {name_of(other)} each compute advantages. Keep one.")
        self.token_method = self._only_token_method()
        self.turn_methods = self.defining("turn_advantages")
        self.teacher = self._shared_setting(TEACHER, "teacher")
        self.top_k: int | None = self._shared_setting("uncertainty", "top_k")
        self.embedding_model = self._shared_setting("embeddings", "embedding_model")
        self._embedding_device = self._shared_setting("embeddings", "embedding_device")
        self._embedding_dtype = self._shared_setting("embeddings", "embedding_dtype")
        self._check_rewards_are_read()

    def defining(self, hook: str) -> list[ShapingMethod]:
        return [method for method in self.methods if overrides(method, hook)]

    @property
    def needs_no_reward(self) -> bool:
        """Whether the run can do without a reward function."""
        return TEACHER in self.needs or any(not method.reads_rewards for method in self.reward_shapers)

    def load_embedder(self, rank_device: torch.device | None) -> Embedder | None:
        """None if no method needs embeddings, or if they are the policy's."""
        if self.embedding_model in (None, POLICY):
            return None
        return as_embedder(self.embedding_model, self._embedding_device or rank_device, self._embedding_dtype)

    def needs_at(self, step: int, total_steps: int) -> frozenset[str]:
        acting = [method for method in self.methods if not method._needs_nothing_at(step, total_steps)]
        return frozenset(signal for method in acting for signal in needs_of(method))

    def groups_to_shape(self, rewards: Tensor, sources: Sequence[str] | None = None) -> Tensor:
        """Groups with unequal rewards, plus any that a method asks for, because an earlier method may break a tie."""
        wanted = has_signal(rewards)
        for method in self.methods:
            if overrides(method, "shape_rewards") or needs_of(method) & {"answers", "embeddings"}:
                seen = in_sources(method, sources)
                seen = torch.ones_like(wanted) if seen is None else seen
                if seen.any():
                    wanted[seen] |= method.groups_to_shape(rewards[seen])
        return wanted

    def live_groups(self, groups: Groups, live: Tensor) -> Tensor:
        """[groups]: `live`, as the methods revise it in the order in which they act."""
        for method in sorted(self.methods, key=_first_hook):
            live = run_mask_hook(method, "live_groups", groups, live)
        if self.turn_methods:
            with self.state_restored():
                turns = self.turn_advantages(replace(groups, metrics={}, columns={}), torch.zeros_like(groups.rewards))
            live = live | (turns != 0).flatten(1).any(1)
        return live

    def run(self, groups: Groups, call: Callable[..., Tensor] | None = None) -> Shaped:
        """Every hook but the per-token one.

        Args:
            call: `call(hook, groups, ...)` runs the hook of that name, where a trainer has its own.
        """
        call = call or (lambda hook, *given: getattr(self, hook)(*given))
        rewards = call("shape_rewards", groups)
        groups, kept = replace(groups, rewards=rewards), torch.ones_like(rewards, dtype=torch.bool)
        for method in self.defining("rollouts_to_keep"):
            kept = kept & run_mask_hook(method, "rollouts_to_keep", groups)
            groups = groups._without(~kept)
        advantages = call("shape_advantages", groups, call("compute_advantages", groups))
        return Shaped(
            rewards, kept, advantages, self.turn_advantages(groups, advantages) if self.turn_methods else None
        )

    def shape_rewards(self, groups: Groups) -> Tensor:
        for method in self.reward_shapers:
            groups = replace(groups, rewards=run_hook(method, "shape_rewards", groups))
        return groups.rewards

    def compute_advantages(self, groups: Groups) -> Tensor:
        advantages = plain_advantages(groups)
        for method in self._advantage_methods:
            computed, seen = run_hook(method, "compute_advantages", groups), in_sources(method, groups.sources)
            advantages = computed if seen is None else computed.where(seen[:, None], advantages)
        return advantages

    def shape_advantages(self, groups: Groups, advantages: Tensor) -> Tensor:
        for method in self.defining("shape_advantages"):
            advantages = run_hook(method, "shape_advantages", groups, advantages)
        return advantages

    def turn_advantages(self, groups: Groups, advantages: Tensor) -> Tensor:
        """From the rollouts' advantages."""
        by_turn = advantages[..., None] * groups.require("turn_mask")
        for method in self.turn_methods:
            by_turn = run_turn_hook(method, groups, by_turn)
        return by_turn

    def token_advantages(self, tokens: Tokens) -> Tensor:
        assert self.token_method is not None
        return run_token_hook(self.token_method, tokens)

    @property
    def stateful(self) -> dict[str, ShapingMethod]:
        """The methods that have state, by their class's name. A second one of a class has the suffix `_2`."""
        methods = self.defining("state_dict")
        return dict(zip(numbered(map(name_of, methods)), methods, strict=True))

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

    def _only_token_method(self) -> ShapingMethod | None:
        owners = self.defining("token_advantages")
        if len(owners) > 1:
            raise InputError(f"{' and '.join(map(name_of, owners))} each compute per-token advantages. Keep one.")
        return owners[0] if owners else None

    def _shared_setting(self, signal: str, attribute: str) -> Any:
        values = [getattr(method, attribute) for method in self.methods if signal in needs_of(method)]
        if any(value != values[0] for value in values):
            raise InputError(f"Methods share one '{signal}' signal, but differ in {attribute}: {values}.")
        return values[0] if values else None

    def _check_rewards_are_read(self) -> None:
        in_order = [*self.reward_shapers, *self.defining("rollouts_to_keep"), *self.defining("compute_advantages")]
        for place, method in enumerate(in_order):
            earlier = [other for other in in_order[:place] if other is not method]
            earlier = [other for other in earlier if overlap(sources_of(other), sources_of(method))]
            if earlier and not method.reads_rewards:
                raise InputError(
                    f"{name_of(earlier[0])} has no meaning before {name_of(method)}: it works on the rewards, and "
                    f"{name_of(method)} does not read them."
                )


def needs_of(method: ShapingMethod) -> frozenset[str]:
    named = frozenset([method.needs] if isinstance(method.needs, str) else method.needs)
    return named | {"turns"} if overrides(method, "turn_advantages") else named


def adjusted_settings(methods: Sequence[ShapingMethod], args: Any) -> Any:
    """TRL's config after each method's `trl_settings`. The user's stays as it is, since another trainer may use it."""
    for method in (method for method in methods if overrides(method, "trl_settings")):
        if args is None:
            raise InputError(f"{name_of(method)} adjusts TRL's settings, but the trainer has no args.")
        if (args := method.trl_settings(copy.copy(args))) is None:
            raise InputError(f"{name_of(method)}.trl_settings must return the config.")
    return args


def _first_hook(method: ShapingMethod) -> int:
    return [*(overrides(method, hook) for hook in HOOKS), True].index(True)


def _acts(method: ShapingMethod) -> bool:
    """Whether it does more than adjust TRL's settings."""
    return method.acts_on_level_groups or any(overrides(method, hook) for hook in (*HOOKS, "live_groups", "state_dict"))


def _check_definition(method: ShapingMethod) -> None:
    name = name_of(method)
    if not (
        isinstance(method, GRPO) or any(overrides(method, hook) for hook in (*HOOKS, "live_groups", "trl_settings"))
    ):
        raise InputError(
            f"{name} defines neither shape_rewards nor compute_advantages, nor shape_advantages, turn_advantages, "
            "token_advantages, rollouts_to_keep, live_groups or trl_settings."
        )
    if overrides(method, "state_dict") != overrides(method, "load_state_dict"):
        raise InputError(f"{name} must define both state_dict and load_state_dict, or its state is lost on a resume.")
    if sources_of(method) and (overrides(method, "trl_settings") or not method.clips_ratio):
        raise InputError(f"{name} changes the loss for all rollouts, so it cannot have sources.")
    if TEACHER in needs_of(method) and getattr(method, "teacher", None) is None:
        raise InputError(f"{name} needs a teacher: a model, its name, or the URL of a vLLM server.")
    for signal in needs_of(method):
        require_known(f"signal in {name}.needs", signal, [*SIGNALS, TEACHER])
