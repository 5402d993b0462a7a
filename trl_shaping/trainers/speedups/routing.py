"""Handing a packed pass's route to the model's attention, in place of a mask.

A model makes its masks once and gives them to each layer's kernel. So a route also reaches a layer that activation
checkpointing runs again in the backward pass. No other thread and no other model is ever given one.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedConfig
from transformers.masking_utils import AttentionMaskInterface, flash_attention_mask
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from .attention import Flash, Kernel, Rectangles, Route, TokenPath, Varlen

_this_thread = threading.local()


@dataclass
class _PackedPass:
    paths: Sequence[TokenPath]
    config: PreTrainedConfig
    prefers_varlen: bool
    routes: list[Route] = field(default_factory=list)


@contextmanager
def attending_along(
    paths: Sequence[TokenPath], config: PreTrainedConfig, prefers_varlen: bool = False
) -> Iterator[list[Route]]:
    """For one forward pass of the model that has this config. It raises if the model's attention went another way."""
    _wrap_lookups()
    packed = _PackedPass(paths, config.get_text_config(), prefers_varlen)
    _this_thread.packed_pass = packed
    try:
        yield packed.routes
    finally:
        _this_thread.packed_pass = None
    if not any(route.was_taken for route in packed.routes):
        raise NotImplementedError("the model does not use transformers' attention interface")


@cache
def _wrap_lookups() -> None:
    """The wrappers stay, since a backward pass can come at any time. They change nothing outside a packed pass."""
    find_kernel = ALL_ATTENTION_FUNCTIONS.get_interface
    find_mask = AttentionMaskInterface.__getitem__

    def mask_function(interface: AttentionMaskInterface, name: str) -> Callable[..., Any]:
        make_mask = find_mask(interface, name)
        return partial(_mask_or_route, make_mask) if getattr(_this_thread, "packed_pass", None) else make_mask

    AttentionMaskInterface.__getitem__ = mask_function
    ALL_ATTENTION_FUNCTIONS.get_interface = lambda *args, **kwargs: partial(_attend, find_kernel(*args, **kwargs))


def _mask_or_route(make_mask: Callable[..., Any], **arguments: object) -> Tensor | Route | None:
    packed = getattr(_this_thread, "packed_pass", None)
    if packed is None or arguments.get("config") is not packed.config:
        return make_mask(**arguments)
    if arguments.get("use_vmap"):
        raise NotImplementedError("the model adds another pattern to the causal mask")
    if make_mask is flash_attention_mask:
        packed.routes.append(Flash(packed.paths, arguments))
    elif packed.prefers_varlen:
        packed.routes.append(Varlen(packed.paths, arguments))
    else:
        packed.routes.append(Rectangles(packed.paths, make_mask, arguments))
    return packed.routes[-1]


def _attend(
    function: Callable[..., Any],
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | Route | None = None,
    *args: object,
    **kwargs: object,
) -> Any:
    if not isinstance(attention_mask, Route):
        return function(module, query, key, value, attention_mask, *args, **kwargs)
    # The masks are made by now. A Hub kernel that loads next looks up a mask function to keep, and must not get ours.
    _this_thread.packed_pass = None
    attention_mask.was_taken = True
    # These are the flat row's positions, which would mislead the kernel.
    kwargs.pop("position_ids", None)
    return attention_mask.attend(Kernel(function, module, args, kwargs), query, key, value), None
