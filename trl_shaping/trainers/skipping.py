"""`skip_zero_advantage`: no pass for rollouts that cannot change the gradient.

TRL's loss still sees every row, so its denominators are unchanged. A skipped row gets constant logprobs.
"""

import math
from typing import Any

import torch
from torch import Tensor

from .._patching import replaced
from .base import TrainerPart, loss_mask
from .exactness import is_customised, why_not_skip

# An override of one of these may change the advantages, or run the policy while the batch is made.
_MAY_INTERFERE = (
    "_generate_and_score_completions",
    "_generate",
    "_calculate_rewards",
    "_prepare_inputs",
    "training_step",
    "compute_loss",
)


class SkipsZeroAdvantage(TrainerPart):
    _skips = False
    _loss_inputs: dict[str, Any] | None = None  # set while TRL computes a loss in which rows may be skipped
    _put_off: list[Any] | None = None  # the arguments of the old-policy pass, while that waits for the advantages

    def _prepare_skipping(self) -> None:
        if self._setting("skip_zero_advantage"):
            reason = why_not_skip(self)
            self._skips = reason is None
            if reason:
                self._say_once(f"skip_zero_advantage is not used, because {reason}.")

    def _generate_and_score_completions(self, inputs: list[dict[str, Any]]) -> Any:
        # With vLLM, TRL 1.17 uses the old policy's logprobs at once.
        can_wait = self._skips and self.model.training and not self.use_vllm
        self._put_off = [] if can_wait and not is_customised(self, *_MAY_INTERFERE) else None
        return super()._generate_and_score_completions(inputs)

    # A rollout_func or a reward function may run the policy itself, and that pass must not wait.

    def _generate(self, prompts: list[Any]) -> Any:
        with replaced(self, _put_off=None):
            return super()._generate(prompts)

    def _calculate_rewards(self, *args: Any, **kwargs: Any) -> Any:
        with replaced(self, _put_off=None):
            return super()._calculate_rewards(*args, **kwargs)

    def _finish_old_policy_pass(self, batch: dict[str, Any]) -> None:
        put_off, self._put_off = self._put_off, None
        if not put_off:
            return
        model, input_ids, attention_mask, width, size = put_off
        rows = _counting_rows(batch)
        for start in range(0, len(input_ids), size):
            own = rows[(rows >= start) & (rows < start + size)]
            if len(own) or self._passes_are_collective:
                with torch.no_grad():
                    logps, _ = self._pass_over(own, model, input_ids, attention_mask, width, None)
                batch["old_per_token_logps"][own] = logps

    def _compute_loss(self, model: Any, inputs: dict[str, Any]) -> Any:
        if not (self._skips and self.model.training) or is_customised(self, "_compute_loss"):
            return super()._compute_loss(model, inputs)
        seen: dict[str, Any] = dict(inputs)
        with replaced(self, _loss_inputs=seen):
            loss = super()._compute_loss(model, inputs)
        entropy, tokens, skipped, rows = self.accelerator.reduce(seen["totals"], "sum").tolist()
        self._metrics["train"]["entropy"][-1] = entropy / tokens if tokens else math.nan  # TRL counted skipped tokens
        self._metrics["train"]["shaping/skipped_rollouts"].append(skipped / rows)
        return loss

    def _get_per_token_logps_and_entropies(
        self, model: Any, input_ids: Tensor, attention_mask: Tensor, logits_to_keep: int, *args: Any, **kwargs: Any
    ) -> Any:
        known = ("batch_size", "compute_entropy", "compute_aux_loss", "sampling_mask")
        is_text = not args and all(value is None for name, value in kwargs.items() if name not in known)
        if self._put_off == [] and is_text and self._loss_inputs is None and "batch_size" in kwargs:
            self._put_off = [model, input_ids, attention_mask, logits_to_keep, kwargs["batch_size"]]
            return torch.zeros(len(input_ids), logits_to_keep, device=input_ids.device), None, None

        inputs, plain = self._loss_inputs, super()._get_per_token_logps_and_entropies
        if inputs is None:
            return plain(model, input_ids, attention_mask, logits_to_keep, *args, **kwargs)
        if not is_text:
            self._say_once("skip_zero_advantage is not used for batches with images.")
        rows = _counting_rows(inputs) if is_text else torch.arange(len(input_ids), device=input_ids.device)
        if len(rows) == len(input_ids):
            logps, entropies, _ = plain(model, input_ids, attention_mask, logits_to_keep, *args, **kwargs)
        else:
            logps = _constant_logps(inputs)
            entropies = torch.zeros_like(logps)
            if len(rows) or self._must_pass:
                computed = self._pass_over(rows, model, input_ids, attention_mask, logits_to_keep, inputs)
                logps, entropies = (
                    all_.index_put((rows,), own) for all_, own in zip((logps, entropies), computed, strict=True)
                )
            else:
                logps.requires_grad_()

        mask = loss_mask(inputs)[rows]
        counts = logps.new_tensor([len(input_ids) - len(rows), len(input_ids)])
        inputs["totals"] = torch.stack([(entropies.detach()[rows] * mask).sum(), mask.sum(), *counts]).float()
        return logps, entropies, None

    def _pass_over(
        self, rows: Tensor, model: Any, input_ids: Tensor, mask: Tensor, width: int, inputs: dict[str, Any] | None
    ) -> tuple[Tensor, Tensor]:
        """With no rows it runs two tokens, and ties the empty result to the weights, so their gradients are zeros."""
        plain = super()._get_per_token_logps_and_entropies
        if not len(rows):
            ids = input_ids[:1, -width - 1 :][:, :2]
            logps = plain(model, ids, torch.ones_like(ids), 1)[0][:0].expand(0, width).float()
            return logps, logps.detach()
        support = {"sampling_mask": inputs["sampling_mask"][rows]} if inputs and "sampling_mask" in inputs else {}
        logps, entropies, _ = plain(model, input_ids[rows], mask[rows], width, compute_entropy=bool(inputs), **support)
        return logps.float(), logps if entropies is None else entropies.float()

    @property
    def _passes_are_collective(self) -> bool:
        return bool(self.accelerator.num_processes > 1 or self.is_deepspeed_enabled or self.is_fsdp_enabled)

    @property
    def _must_pass(self) -> bool:
        """The optimiser passes over a weight with no gradient, where a zero one lets momentum and decay act."""
        if self._passes_are_collective:
            return True
        return bool(self.accelerator.sync_gradients) and all(weight.grad is None for weight in self.model.parameters())


def _counting_rows(inputs: dict[str, Any]) -> Tensor:
    advantages = inputs["advantages"]
    return ((advantages.view(len(advantages), -1) != 0) & loss_mask(inputs).bool()).any(1).nonzero()[:, 0]


def _constant_logps(inputs: dict[str, Any]) -> Tensor:
    """Those that make a skipped row's importance ratios 1."""
    known = inputs.get("old_per_token_logps", inputs.get("sampling_per_token_logps"))
    return (
        torch.zeros_like(inputs["completion_ids"], dtype=torch.float32) if known is None else known.nan_to_num().float()
    )
