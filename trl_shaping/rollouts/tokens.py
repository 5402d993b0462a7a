"""A rollout as token ids, and its split into turns."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import TYPE_CHECKING, Self

from .._utils.names import as_list

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Ids = tuple[int, ...]


@dataclass(frozen=True)
class TokenRollout:
    """`generated` is false for the tokens of the completion that a tool or the environment supplied."""

    prompt: Ids
    completion: Ids
    generated: tuple[bool, ...]

    @classmethod
    def of(cls, prompt: Sequence[int], completion: Sequence[int], tool_mask: Sequence[int] | None) -> Self:
        generated = (True,) * len(completion) if tool_mask is None else tuple(map(bool, tool_mask))
        return cls(tuple(map(int, prompt)), tuple(map(int, completion)), generated)

    @property
    def turns(self) -> list[tuple[Ids, Ids]]:
        """For each run of generated tokens, the tokens just before it and its own. There is at least one."""
        if all(self.generated):
            return [(self.prompt, self.completion)]
        turns = []
        before = self.prompt
        start = 0
        for is_generated, run in groupby(self.generated):
            end = start + len(list(run))
            if is_generated:
                turns.append((before, self.completion[start:end]))
                before = ()
            else:
                before += self.completion[start:end]
            start = end
        return turns or [(before, ())]

    @property
    def last_observation(self) -> Ids:
        """The tokens after the last turn."""
        if not any(self.generated):
            return ()
        trailing = self.generated[::-1].index(True)
        return self.completion[len(self.generated) - trailing :]


def without_padding(
    rollout: TokenRollout, tokenizer: "PreTrainedTokenizerBase", generation_kwargs: Mapping[str, object]
) -> TokenRollout:
    """TRL ends a completion only at its own end tokens, so one that `generation_kwargs` stopped still has padding."""
    length = len(rollout.completion)
    while length > 1 and rollout.completion[length - 1] == tokenizer.pad_token_id:
        length -= 1
    if length == len(rollout.completion):
        return rollout
    kept = rollout.completion[:length]
    stop_ids = as_list(generation_kwargs.get("eos_token_id"))
    stop_strings = as_list(generation_kwargs.get("stop_strings"))
    if kept[-1] in stop_ids or any(stop and stop in tokenizer.decode(kept) for stop in stop_strings):
        return TokenRollout(rollout.prompt, kept, rollout.generated[:length])
    return rollout
