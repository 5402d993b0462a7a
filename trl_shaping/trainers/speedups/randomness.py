"""Whether the policy's pass draws random numbers. If it does, a pass over other rows would draw other ones."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from ..._utils.devices import without_cudnn_attention
from ..._utils.ranks import gather, gather_numbers
from ..._utils.sharding import reshard
from .flat_row import PaddedBatch, TRLForward

_HARMLESS_HOOK = "make_inputs_require_grads"


@dataclass
class RandomnessProbe:
    device: torch.device
    is_random: bool = False
    _probed: list[list[float]] | None = None

    def update(self, model: nn.Module, trl_forward: TRLForward, is_needed: bool) -> None:
        """Makes a pass over two tokens, unless the model is as it was at the last one. Every rank must call this."""
        is_due = is_needed and _rates_and_hooks(model) != self._probed
        # A sharded model's pass needs all ranks, so all make it if any must.
        if not gather_numbers(np.array([int(is_due)]), self.device).any():
            return
        ids = torch.ones(1, 2, dtype=torch.long, device=self.device)
        devices = [] if self.device.type == "cpu" else [self.device]
        with torch.random.fork_rng(devices, device_type=self.device.type), torch.no_grad(), without_cudnn_attention():
            before = self._generator_states()
            PaddedBatch(ids, ids, 1).through(trl_forward)
            self.is_random = any(gather([not torch.equal(before, self._generator_states())]))
        # TRL's sync of the weights with vLLM expects them in their shards.
        reshard(model)
        self._probed = _rates_and_hooks(model)

    def _generator_states(self) -> Tensor:
        if self.device.type == "cpu":
            return torch.get_rng_state()
        return torch.cat([torch.get_rng_state(), torch.get_device_module(self.device).get_rng_state(self.device)])


def _rates_and_hooks(model: nn.Module) -> list[list[float]]:
    """What a callback changes to add dropout or noise: a module's mode, one of its floats, or its number of hooks."""
    found = []
    for module in model.modules():
        # transformers adds one of these to the embeddings each time that TRL turns checkpointing back on.
        hooks = [hook for hook in module._forward_hooks.values() if getattr(hook, "__name__", "") != _HARMLESS_HOOK]
        rates = [value for value in vars(module).values() if isinstance(value, float)]
        found.append([module.training, len(hooks), len(module._forward_pre_hooks), *rates])
    return found
