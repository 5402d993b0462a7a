"""`share_prompts`: a prompt goes through the model once for all of its completions."""

import math
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from .base import TrainerPart
from .exactness import may_regroup, why_not_share
from .packing import Packed, Plan, plan
from .prefill import shared_prefill

_ROW = "row_in_generation_batch"
_PER_TOKEN = (
    "completion_ids",
    "completion_mask",
    "tool_mask",
    *(f"{of}_per_token_logps" for of in ("old", "ref", "sampling")),
)
_PER_ROW = ("prompt_ids", "prompt_mask", "advantages", "importance_sampling_ratio")


class SharesPrompts(TrainerPart):
    _shares = False
    _ungrouped: dict[str, Any] | None = None

    def _prepare_sharing(self) -> None:
        if self._setting("share_prompts"):
            reason = why_not_share(self, self._causal_lm)
            self._shares = reason is None
            if reason:
                self._say_once(f"share_prompts is not used, because {reason}.")

    def _generate(self, prompts: list[Any]) -> Any:
        is_plain = not (self.use_vllm or self.use_transformers_continuous_batching or self.rollout_func)
        with shared_prefill(self._causal_lm.base_model) if self._shares and is_plain else nullcontext():
            return super()._generate(prompts)

    def _get_per_token_logps_and_entropies(
        self,
        model: Any,
        input_ids: Tensor,
        attention_mask: Tensor,
        logits_to_keep: int,
        batch_size: int | None = None,
        compute_entropy: bool = False,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        plain = super()._get_per_token_logps_and_entropies
        has_more = bool(args) or any(value is not None and value is not False for value in kwargs.values())
        if self._shares and has_more:
            self._say_once("share_prompts is not used for batches with images or sampling masks.")
        if not self._shares or has_more:
            return plain(model, input_ids, attention_mask, logits_to_keep, batch_size, compute_entropy, *args, **kwargs)

        size = batch_size or len(input_ids)
        parts = []
        for ids, mask in zip(input_ids.split(size), attention_mask.split(size), strict=True):  # one pass each, as TRL
            rows = self._plan(ids, mask, logits_to_keep).rows
            if rows is None:
                parts.append(plain(model, ids, mask, logits_to_keep, None, compute_entropy)[:2])
            else:
                packed = Packed(ids, mask, logits_to_keep, rows, self.pad_to_multiple_of or 1)
                parts.append(self._packed_pass(model, packed, compute_entropy))
        logps, entropies = zip(*parts, strict=True)
        return torch.cat(logps), torch.cat(entropies) if compute_entropy else None, None

    def _packed_pass(self, model: Any, packed: Packed, compute_entropy: bool) -> tuple[Tensor, Tensor | None]:
        causal_lm = self._causal_lm
        mask_dtype = torch.bool if causal_lm.config._attn_implementation == "sdpa" else causal_lm.dtype
        with self.accelerator.autocast():
            output = model(**packed.model_inputs(mask_dtype))
        return packed.unpacked(output.log_probs), packed.unpacked(output.entropy) if compute_entropy else None

    def _plan(self, input_ids: Tensor, attention_mask: Tensor, completion_width: int) -> Plan:
        return plan(input_ids, attention_mask, completion_width, self.model.config.hidden_size)

    def _keep_for_regrouping(self, batch: dict[str, Any]) -> None:
        """TRL is about to shuffle the batch into micro-batches, which parts the rollouts of a group."""
        is_plain = batch.keys() <= {*_PER_TOKEN, *_PER_ROW, "num_items_in_batch"}
        if self._shares and self.model.training and self._window > 1 and is_plain and may_regroup(self):
            self._ungrouped = dict(batch)
            batch[_ROW] = torch.arange(len(batch["advantages"]))

    def _prepare_inputs(self, generation_batch: Any) -> Any:
        inputs = super()._prepare_inputs(generation_batch)
        batch, self._ungrouped = self._ungrouped, None
        if batch is None:
            return inputs
        shuffled = self._buffered_inputs
        position = next(i for i, micro_batch in enumerate(shuffled) if micro_batch is inputs)
        rows = torch.stack([micro_batch.pop(_ROW) for micro_batch in shuffled])
        in_order = rows.view(-1, self._window * rows.size(1)).sort().values.view_as(rows)
        regrouped = [self._micro_batch(batch, part) for part in in_order]
        if self._cost(regrouped) < self._cost(shuffled):
            shuffled[:] = regrouped
        return shuffled[position]

    @property
    def _window(self) -> int:
        """This many micro-batches in a row are always in one optimiser step."""
        return math.gcd(self.args.steps_per_generation, self.args.gradient_accumulation_steps)

    def _micro_batch(self, batch: dict[str, Any], rows: Tensor) -> dict[str, Any]:
        multiple = self.pad_to_multiple_of or 1
        width = -(-max(int(batch["completion_mask"][rows].sum(1).max()), 1) // multiple) * multiple
        taken = {name: value[rows] if value.dim() else value for name, value in batch.items()}
        is_per_token = {name: name in _PER_TOKEN or name == "importance_sampling_ratio" for name in batch}
        return {name: value[:, :width] if is_per_token[name] else value for name, value in taken.items()}

    def _cost(self, micro_batches: list[dict[str, Any]]) -> float:
        def whole(batch: dict[str, Any], part: str) -> Tensor:
            return torch.cat([batch[f"prompt_{part}"], batch[f"completion_{part}"]], dim=1)

        return sum(
            self._plan(whole(b, "ids"), whole(b, "mask"), b["completion_ids"].size(1)).cost for b in micro_batches
        )
