"""This rank's rollouts as token ids."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any, Self

from torch import Tensor


@dataclass(frozen=True)
class TokenRollout:
    """One rollout. `generated` is false for completion tokens that a tool or the environment supplied."""

    prompt: tuple[int, ...]
    completion: tuple[int, ...]
    generated: tuple[bool, ...]

    @classmethod
    def of(cls, prompt: Sequence[int], completion: Sequence[int], tool_mask: Sequence[int] | None) -> Self:
        generated = (True,) * len(completion) if tool_mask is None else tuple(map(bool, tool_mask))
        return cls(tuple(map(int, prompt)), tuple(map(int, completion)), generated)

    @property
    def generated_ids(self) -> list[int]:
        return list(compress(self.completion, self.generated))


@dataclass
class Batch:
    """What the steps inside TRL's `_generate_and_score_completions` learn of the batch. Its last three are global."""

    rollouts: list[TokenRollout]
    needs: frozenset[str]
    uncertainty: list[float] | None
    embeddings: Tensor | None
    prompts: Sequence[Any] = ()
    texts: Sequence[str] = ()
    golds: Sequence[Any] = ()
    per_function: Tensor | None = None
    rewards: Tensor | None = None
    wanted: Tensor | None = None  # the groups that are embedded and have their answers compared


def without_padding(rollout: TokenRollout, tokenizer: Any, generation_kwargs: Mapping[str, Any]) -> TokenRollout:
    """TRL ends a completion only at its own end tokens, so one that `generation_kwargs` stopped still has padding."""
    length = len(rollout.completion)
    while length > 1 and rollout.completion[length - 1] == tokenizer.pad_token_id:
        length -= 1
    if length == len(rollout.completion):
        return rollout
    kept = rollout.completion[:length]
    stop_ids, stop_strings = (_as_list(generation_kwargs.get(key)) for key in ("eos_token_id", "stop_strings"))
    if kept[-1] in stop_ids or (stop_strings and any(stop in tokenizer.decode(kept) for stop in stop_strings)):
        return TokenRollout(rollout.prompt, kept, rollout.generated[:length])
    return rollout


def _as_list(value: Any) -> list[Any]:
    if value is None:
        return []
    return list(value) if isinstance(value, list | tuple) else [value]
