"""What `preview` returns."""

import textwrap
from dataclasses import dataclass
from typing import NamedTuple

import pandas as pd

from .._utils.errors import printable
from ..symptoms.reward_table import table_texts

_LONGEST_TEXT = 1200


class ShownRollout(NamedTuple):
    prompt: str
    completion: str
    reward: float


@dataclass(frozen=True, repr=False, eq=False)
class Preview:
    """What a config's rewards make of its starting policy. Print it.

    Attributes:
        rollouts: How many were sampled.
        rewards: A row for each reward, with its `weight`, `mean`, `share_of_none`, `share_of_signal` and `correlation`.
        cut_off: The share of rollouts that reached `max_completion_length`.
        level: The share of groups whose rewards are all equal.
        best: The `prompt`, `completion` and `reward` of the best rollout, or None if none has a reward.
        worst: The same for the worst.
        cheap_replies: A row for each cheap reply, with its mean total `reward`, the `policy`'s on the same prompts, and
            each reward's mean. It is empty if a `rollout_func` does the generating.
    """

    rollouts: int
    rewards: pd.DataFrame
    cut_off: float
    level: float
    best: ShownRollout | None
    worst: ShownRollout | None
    cheap_replies: pd.DataFrame

    @property
    def winning_replies(self) -> list[str]:
        """The cheap replies that beat the policy's mean."""
        table = self.cheap_replies
        return [] if table.empty else list(table.index[table["reward"] > table["policy"] + 1e-6])

    def __repr__(self) -> str:
        parts = [
            f"Of {self.rollouts:,} rollouts from the starting policy, {self.cut_off:.0%} are cut off by "
            f"max_completion_length. {self.level:.0%} of the groups have equal rewards, and so give no gradient.",
            table_texts(self.rewards).to_string(),
        ]
        for title, rollout in (("best", self.best), ("worst", self.worst)):
            if rollout:
                parts.append(
                    f"The {title} rollout has a reward of {rollout.reward:.3g}.\n"
                    f"  Prompt:\n{_quoted(rollout.prompt)}\n  Completion:\n{_quoted(rollout.completion)}"
                )
        if self.cheap_replies.empty:
            parts.append("No cheap reply was scored, because a rollout_func does the generating.")
        else:
            parts.append(table_texts(self.cheap_replies).to_string())
            verdict = "No cheap reply beats the policy's mean."
            if self.winning_replies:
                verdict = (
                    f"These cheap replies beat the policy's mean: {', '.join(self.winning_replies)}. Training may "
                    "drift towards them, so look at the rewards that pay them."
                )
            parts.append(verdict)
        return printable("\n\n".join(parts))


def _quoted(text: str) -> str:
    if len(text) > _LONGEST_TEXT:
        half = _LONGEST_TEXT // 2
        text = f"{text[:half]}\n[{len(text) - _LONGEST_TEXT:,} characters are left out]\n{text[-half:]}"
    return textwrap.indent(text, "    | ", lambda line: True)
