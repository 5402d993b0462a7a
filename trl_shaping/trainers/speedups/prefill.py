"""Reading each distinct prompt once at the start of `generate`."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache, PreTrainedModel
from transformers.utils import ModelOutput

_ROW_INPUTS = ("input_ids", "attention_mask", "position_ids")


@contextmanager
def shared_prefill(causal_lm: PreTrainedModel) -> Iterator[None]:
    """A pass that fills an empty cache runs on the distinct rows. The cache and the states are then copied out."""
    # A multimodal model may keep other state for each row.
    if causal_lm.config.get_text_config() is not causal_lm.config:
        yield
        return
    backbone = causal_lm.base_model
    pending: list[tuple[DynamicCache, Tensor]] = []

    def keep_distinct(
        module: nn.Module, args: tuple[Tensor, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Tensor, ...], dict[str, Any]] | None:
        # The argument's name differs between models.
        cache = next((value for value in kwargs.values() if type(value) is DynamicCache), None)
        rows = {name: kwargs.get(name) for name in _ROW_INPUTS}
        if args or cache is None or cache.get_seq_length() or rows["input_ids"] is None:
            return None
        given = {name: value for name, value in rows.items() if value is not None}
        if any(not isinstance(v, Tensor) or v.shape != kwargs["input_ids"].shape for v in given.values()):
            return None
        if any(isinstance(value, Tensor) and value.dim() > 1 for name, value in kwargs.items() if name not in given):
            return None
        stacked = torch.stack([value.long() for value in given.values()], 1)
        distinct, inverse = stacked.unique(dim=0, return_inverse=True)
        pending.append((cache, inverse))
        return args, kwargs | {name: distinct[:, i].to(value.dtype) for i, (name, value) in enumerate(given.items())}

    def copy_out(module: nn.Module, args: tuple[Tensor, ...], output: ModelOutput) -> None:
        if pending:
            cache, inverse = pending.pop()
            cache.reorder_cache(inverse)
            output["last_hidden_state"] = output.last_hidden_state[inverse.to(output.last_hidden_state.device)]

    with backbone.register_forward_pre_hook(keep_distinct, with_kwargs=True), backbone.register_forward_hook(copy_out):
        yield
