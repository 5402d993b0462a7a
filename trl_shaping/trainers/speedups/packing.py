"""`share_prompts`: TRL's log-prob pass on a flat row, once that is seen to give the same log-probs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from accelerate import Accelerator
from torch import Tensor
from transformers import PreTrainedModel
from trl.trainer.utils import pad

from ..._utils.devices import without_cudnn_attention
from ..._utils.ranks import gather
from ...rollouts.tokens import TokenRollout
from .flat_row import FlatRow, PaddedBatch, Scores, TRLForward, is_worth_packing
from .routing import attending_along

# The check takes this many tokens of a prompt, and as many of a completion.
_CHECKED_TOKENS = 32
# Rounding explains this mean difference in a token's log-prob, by the coarsest precision in use.
_ROUNDING = {torch.bfloat16: 2**-4, torch.float16: 2**-7, torch.float32: 1e-4}


@dataclass(kw_only=True)
class Packing:
    """Packed passes, and the check that allows them.

    Attributes:
        checked_kernel: The policy's attention implementation when `check` last ran.
        fault: Why that check failed, if it did.
        route: The name of the route that attention took in the last packed pass.
    """

    accelerator: Accelerator
    warn: Callable[[str], None]
    checked_kernel: str | None = None
    fault: str | None = None
    route: str | None = None
    _prefers_varlen: bool = False

    def check(
        self,
        trl_forward: TRLForward,
        models: Sequence[PreTrainedModel],
        kernel: str,
        rollouts: Sequence[TokenRollout],
    ) -> None:
        """Finds a route on which parts of three rollouts get their plain log-probs. Every rank must call this."""
        batch = _checked_batch(rollouts, self.accelerator.device)
        configs = [self.accelerator.unwrap_model(model).config.get_text_config() for model in models]
        # A teacher may have a smaller vocabulary than the policy.
        batch.input_ids.clamp_(max=min(config.vocab_size for config in configs) - 1)
        with torch.no_grad(), without_cudnn_attention():
            plain = [batch.through(partial(trl_forward, model))[0] for model in models]

        def first_fault() -> str | None:
            faults = [self._fault(model, batch, logps) for model, logps in zip(models, plain, strict=True)]
            return next((fault.splitlines()[0] for fault in gather(faults) if fault), None)

        self._prefers_varlen = kernel == "sdpa" and suits_varlen(self.accelerator.device, self._dtypes(models[0]))
        self.checked_kernel = kernel
        self.fault = first_fault()
        if self.fault and self._prefers_varlen:
            self.warn(f"Packing does not use torch's varlen_attn, because {self.fault}.")
            self._prefers_varlen = False
            self.fault = first_fault()

    def forward(
        self,
        trl_forward: TRLForward,
        model: PreTrainedModel,
        multiple: int,
        batch: PaddedBatch,
        compute_entropy: bool = False,
    ) -> Scores:
        """TRL's log-probs and entropies from one pass, on a row whose length is a multiple of `multiple`."""
        on_host = batch.on_host()
        if not is_worth_packing(on_host):
            return batch.through(trl_forward, compute_entropy)
        return self._packed(model, FlatRow(on_host, multiple, batch.input_ids.device), compute_entropy)

    def _packed(self, model: PreTrainedModel, row: FlatRow, compute_entropy: bool) -> Scores:
        config = self.accelerator.unwrap_model(model).config
        with attending_along(row.paths, config, self._prefers_varlen) as routes, self.accelerator.autocast():
            output = model(**row.model_inputs())
        self.route = routes[0].name
        return row.unpacked(output.log_probs), row.unpacked(output.entropy) if compute_entropy else None

    @torch.no_grad()
    def _fault(self, model: PreTrainedModel, batch: PaddedBatch, plain: Tensor) -> str | None:
        try:
            packed = self._packed(model, FlatRow(batch.on_host(), 8, batch.input_ids.device), False)[0]
        except Exception as error:
            # A model or kernel that we have never seen can fail in any way.
            return f"a packed pass fails with {type(error).__name__}: {error}"
        tokens = batch.attention_mask[:, -batch.completion_width :].sum().item()
        gap = (packed.float().cpu() - plain.float().cpu()).abs().sum().item() / tokens
        dtypes = self._dtypes(model)
        # TF32 has as many digits as float16.
        if getattr(torch.backends.cuda.matmul, "fp32_precision", None) == "tf32":
            dtypes.add(torch.float16)
        # Any other dtype, such as that of quantised weights, gets the widest limit.
        limit = max(_ROUNDING.get(dtype, _ROUNDING[torch.bfloat16]) for dtype in dtypes)
        return None if gap <= limit else f"packed log-probs differ from plain ones by {gap:.2g}"

    def _dtypes(self, model: PreTrainedModel) -> set[torch.dtype]:
        mixed = {"no": torch.float32, "fp16": torch.float16}.get(self.accelerator.mixed_precision, torch.bfloat16)
        return {mixed, *(weight.dtype for weight in model.parameters())}


def suits_varlen(device: torch.device, dtypes: set[torch.dtype]) -> bool:
    return device.type == "cuda" and bool(dtypes & {torch.bfloat16, torch.float16})


def _checked_batch(rollouts: Sequence[TokenRollout], device: torch.device) -> PaddedBatch:
    prompt = rollouts[0].prompt[-_CHECKED_TOKENS:]
    # One prompt is shared and one has padding, so the check covers both.
    prompts = [prompt, prompt, prompt[len(prompt) // 2 :]]
    completions = [(rollouts[i].completion or prompt)[:_CHECKED_TOKENS] for i in (0, len(rollouts) // 2, -1)]
    left = pad(list(map(torch.tensor, prompts)), -1, "left")
    right = pad(list(map(torch.tensor, completions)), -1, "right")
    padded = torch.cat([left, right], 1).to(device)
    return PaddedBatch(padded.clamp(min=0), (padded >= 0).long(), right.size(1))
