"""`dynamic_sampling`: new prompts take the place of groups with no signal (DAPO, Yu et al., arXiv 2503.14476)."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import mean
from typing import Any

import torch
from torch import Tensor
from trl.trainer.utils import pad

from ..._utils.errors import InputError
from ..._utils.ranks import from_first_rank, gather, rank, world_size
from ...functional import has_signal
from ...methods.engine.stack import MethodStack
from ...rollouts.groups import Groups, chosen_groups
from ...rollouts.record import Rollouts, Sampled, groups_of
from ..loss_inputs import PROMPT_WIDTH, filler, prompt_widths, recount_tokens
from .prompt_feed import PromptFeed, Rows


@dataclass(frozen=True, kw_only=True)
class DynamicSampler:
    """Every rank sees the same whole groups, and takes the first rank's verdicts on them.

    Attributes:
        by_correctness: Judge a group by `correct`, and not by its rewards.
    """

    feed: PromptFeed
    max_rounds: int
    stack: MethodStack
    by_correctness: bool
    pad_token_id: int
    warn: Callable[[str], None]

    def fill(self, sample: Callable[[Rows], Rollouts]) -> Sampled:
        """Samples whole batches until there are enough live groups. The first batch's stay in their places."""
        rounds: list[Rollouts] = []
        gathered: list[Groups] = []
        live: list[bool] = []
        while not rounds or (sum(live) < len(gathered[0].rewards) and len(rounds) < self.max_rounds):
            rounds.append(sample(self.feed.draw()))
            if "num_images" in rounds[-1].output:
                raise InputError("dynamic_sampling works on text only, but the batch has images.")
            gathered.append(groups_of(rounds[-1]))
            live += from_first_rank(self._live_groups(gathered[-1]).tolist())

        count, size = gathered[0].rewards.shape
        # Each dropped group of the first round gives its place to the next live group of a later round.
        spare = (number for number in range(count, len(live)) if live[number])
        trained = [number if live[number] else next(spare, number) for number in range(count)]
        groups = chosen_groups(gathered, trained)
        # A metric is the mean over every round, so it covers the dropped groups too.
        for name in dict.fromkeys(name for drawn in gathered for name in drawn.metrics):
            groups.log(name, mean(drawn.metrics[name] for drawn in gathered if name in drawn.metrics))
        groups.log("dynamic_sampling/rounds", len(rounds))
        groups.log("dynamic_sampling/dropped", 1 - mean(live))
        groups.log("dynamic_sampling/live_groups", mean(live[number] for number in trained))
        if sum(live) < count:
            self.warn(
                f"dynamic_sampling_rounds={self.max_rounds} did not give a full batch of groups with a signal, so "
                "dropped ones fill it up. The metric dynamic_sampling/live_groups shows how often."
            )
        rows = [number * size + rollout for number in trained for rollout in range(size)]
        return Sampled(rounds, trained, self._joined([drawn.output for drawn in rounds], rows), groups)

    def _live_groups(self, groups: Groups) -> Tensor:
        live = has_signal(groups.rewards)
        # A length or format reward makes nearly every group's rewards vary, so those alone would keep them all.
        if self.by_correctness:
            correct = groups.require("correct")
            live = live & (has_signal(correct) | correct.isnan().all(1))
        return self.stack.live_groups(groups, live)

    def _joined(self, outputs: Sequence[dict[str, Any]], rows: list[int]) -> dict[str, Any]:
        """TRL's batch for this rank's share of `rows`, which count through all ranks of all rounds."""
        if len(outputs) == 1:
            return outputs[0]
        outputs = [output | {PROMPT_WIDTH: prompt_widths(output)} for output in outputs]
        share = len(outputs[0]["advantages"])
        device = outputs[0]["advantages"].device
        keys = [key for key, value in outputs[0].items() if value.dim()]

        def holder(row: int) -> int:
            return row // share % world_size()

        def held(row: int) -> dict[str, Tensor]:
            return {key: outputs[row // len(rows)][key][row % share] for key in keys}

        leaving = []
        for place, row in enumerate(rows):
            if holder(row) == rank() and holder(place) != rank():
                # The tensors are copied, because a pickled view would take its whole batch along.
                leaving.append((row, {key: value.to("cpu", copy=True) for key, value in held(row).items()}))
        moved = dict(gather(leaving))
        local = [moved.get(row) or held(row) for row in rows[rank() * share : (rank() + 1) * share]]
        joined = {}
        for key in keys:
            joined[key] = self._stacked(key, [row[key].to(device) for row in local])
        return recount_tokens(joined)

    def _stacked(self, key: str, values: list[Tensor]) -> Tensor:
        if values[0].dim() == 0:
            return torch.stack(values)
        side = "left" if key.startswith("prompt_") else "right"
        stacked: Tensor = pad(values, filler(key, self.pad_token_id), side)
        return stacked
