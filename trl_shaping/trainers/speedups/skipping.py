"""`skip_zero_advantage`: no pass for rollouts that cannot change the gradient.

TRL's loss still sees every row, so its denominators are unchanged. A skipped row has importance ratios of 1.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor
from transformers import PreTrainedModel

from ..loss_inputs import LossInputs, loss_mask
from .flat_row import PaddedBatch


def live_rows(inputs: dict[str, Any]) -> Tensor:
    """True for each rollout with an advantage on a token that the loss counts."""
    advantages: Tensor = inputs["advantages"]
    return ((advantages.view(len(advantages), -1) != 0) & loss_mask(inputs)).any(1)


@dataclass(frozen=True, kw_only=True)
class Skipping:
    accelerator: Accelerator
    is_sharded: bool

    def forward(
        self,
        forward: Callable[..., Any],
        model: PreTrainedModel,
        loss: LossInputs,
        batch: PaddedBatch,
        bounds_shapes: bool,
    ) -> tuple[Tensor, Tensor]:
        """Log-probs and entropies for all rows, with only the live rows going through `forward`.

        Args:
            bounds_shapes: Each new shape is costly, so a pass takes all rows or half of them.
        """
        is_live = live_rows(loss.inputs)
        loss.is_live = is_live
        own = is_live.sum()
        count, count_on_all_ranks = torch.stack([own, self.accelerator.reduce(own, "sum")]).tolist()
        half = len(is_live) // 2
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
        if not (count_on_all_ranks or self._needs_dummy_pass(model)):
            return logps.requires_grad_(), entropies
        two_tokens = batch.input_ids[:1, -batch.completion_width - 1 :][:, :2]
        # The sum of no values is 0, and gives every weight a gradient of zeros.
        return logps + forward(PaddedBatch(two_tokens, torch.ones_like(two_tokens), 1))[0][:0].sum(), entropies

    def announce_pass(self) -> None:
        """A rank that skips nothing calls this in place of `forward`, so that the other ranks make a pass too."""
        if self.accelerator.num_processes > 1:
            self.accelerator.reduce(torch.ones((), dtype=torch.long, device=self.accelerator.device), "sum")

    def _needs_dummy_pass(self, model: PreTrainedModel) -> bool:
        """Whether the model must run although no rank has a live row in this micro-batch."""
        # DeepSpeed's engine reduces the gradients in every backward pass.
        if self.accelerator.state.deepspeed_plugin:
            return True
        if not self.accelerator.sync_gradients:
            return False
        # The ranks exchange gradients in a step's last pass. And an optimiser skips a weight whose gradient is None,
        # so in a step with no pass, momentum and weight decay would not apply.
        is_distributed = self.accelerator.num_processes > 1 or self.is_sharded
        return is_distributed or all(weight.grad is None for weight in model.parameters())


def _sampling_logps(inputs: dict[str, Any]) -> Tensor:
    """The log-probs that TRL's importance ratios compare with. With none, it compares the new ones with themselves."""
    known = inputs.get("old_per_token_logps", inputs.get("sampling_per_token_logps"))
    return (torch.zeros_like(inputs["completion_ids"]) if known is None else known.nan_to_num()).float()
