"""`skip_zero_advantage`: no pass for rollouts that cannot change the gradient.

TRL's loss still sees every row, so its denominators are unchanged. A skipped row has importance ratios of 1.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..loss_inputs import LossInputs, loss_mask
from .flat_row import PaddedBatch


def live_rows(inputs: dict[str, Any]) -> Tensor:
    """True for each rollout with an advantage on a token that the loss counts."""
    advantages: Tensor = inputs["advantages"]
    return ((advantages.view(len(advantages), -1) != 0) & loss_mask(inputs)).any(1)


@dataclass(frozen=True, kw_only=True)
class Skipping:
    accelerator: Any
    is_sharded: bool

    def forward(
        self, forward: Callable[..., Any], model: Any, loss: LossInputs, batch: PaddedBatch, bounds_shapes: bool
    ) -> tuple[Tensor, Tensor]:
        """Log-probs and entropies for all rows, with only the live rows going through `forward`.

        Args:
            bounds_shapes: Each new shape is costly, so a pass takes all rows or half of them.
        """
        loss.is_live = is_live = live_rows(loss.inputs)
        count, half = int(is_live.sum()), len(is_live) // 2
        if count and bounds_shapes:
            count = half if count <= half else len(is_live)
        if count == len(is_live):
            return tuple(forward(batch, True))

        logps = _sampling_logps(loss.inputs)
        entropies = torch.zeros_like(logps)
        if count:
            rows = is_live.int().argsort(descending=True, stable=True)[:count]
            live = forward(batch.rows(rows), True)
            return logps.index_put((rows,), live[0].float()), entropies.index_put((rows,), live[1].float())
        if not self._needs_dummy_pass(model):
            return logps.requires_grad_(), entropies
        two_tokens = batch.input_ids[:1, -batch.completion_width - 1 :][:, :2]
        # The sum of no values is 0, and gives every weight a gradient of zeros.
        return logps + forward(PaddedBatch(two_tokens, torch.ones_like(two_tokens), 1))[0][:0].sum(), entropies

    def _needs_dummy_pass(self, model: Any) -> bool:
        """Whether a micro-batch with no live row must still run the model.

        Other ranks wait for this one in each pass. And optimisers skip a parameter whose grad is None, so without a
        pass in the step, momentum and weight decay would not apply.
        """
        if self.accelerator.num_processes > 1 or self.is_sharded:
            return True
        return bool(self.accelerator.sync_gradients) and all(weight.grad is None for weight in model.parameters())


def _sampling_logps(inputs: dict[str, Any]) -> Tensor:
    """The log-probs that TRL's importance ratios compare with. With none, it compares the new ones with themselves."""
    known = inputs.get("old_per_token_logps", inputs.get("sampling_per_token_logps"))
    return (torch.zeros_like(inputs["completion_ids"]) if known is None else known.nan_to_num()).float()
