"""Per-token advantages inside TRL's own loss, which reads `inputs["advantages"]` after its forward pass."""

import math
import zlib
from typing import Any

import torch
from torch import Tensor

from .._patching import replaced
from ..methods import Tokens
from .base import TrainerPart, loss_mask
from .contract import UnsupportedTRLError


class ShapesTokens(TrainerPart):
    _token_inputs: dict[str, Any] | None = None

    def _compute_loss(self, model: Any, inputs: dict[str, Any]) -> Any:
        method = self._stack.token_method
        if method is None or not self.model.training:
            return super()._compute_loss(model, inputs)
        own = dict(inputs)  # TRL reuses the batch
        unclipped = {} if method.clips_ratio else {"epsilon_low": math.inf, "epsilon_high": math.inf}
        with replaced(self, _token_inputs=own, **unclipped):
            loss = super()._compute_loss(model, own)
        if own["advantages"] is inputs["advantages"]:
            raise UnsupportedTRLError("its loss did not call _get_per_token_logps_and_entropies")
        return loss

    def _get_per_token_logps_and_entropies(self, *args: Any, **kwargs: Any) -> Any:
        result = super()._get_per_token_logps_and_entropies(*args, **kwargs)
        if (inputs := self._token_inputs) is not None:
            inputs["advantages"] = self._stack.token_advantages(self._tokens(inputs, *result[:2]))
        return result

    def _tokens(self, inputs: dict[str, Any], logps: Tensor, entropies: Tensor) -> Tokens:
        logps = logps.detach().float()
        advantages = inputs["advantages"].view(len(logps), -1).expand_as(logps).clone()
        old_logps = inputs.get("old_per_token_logps", logps)
        ratio = (logps - old_logps).exp()
        is_clipped = torch.where(advantages > 0, ratio > 1 + self.epsilon_high, ratio < 1 - self.epsilon_low)
        # From the place in the run, so that sampling is left alone and a resumed run draws the same.
        micro_batch = self._step % self.args.gradient_accumulation_steps
        place = (self.args.seed, self.state.global_step, micro_batch, self.accelerator.process_index)
        return Tokens(
            advantages=advantages,
            logps=logps,
            old_logps=old_logps,
            entropies=entropies.detach().float(),
            mask=loss_mask(inputs).bool(),
            is_clipped=is_clipped & (advantages != 0),
            generator=torch.Generator().manual_seed(zlib.crc32(repr(place).encode())),
        )
