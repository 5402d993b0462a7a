"""Taking finished rows out of the batch while transformers generates.

Only the backbone and the head see fewer rows. The sampler and any hook on the whole model still see every row, so a
seed draws the random numbers that it would have drawn.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache, GenerationConfig, PreTrainedConfig, PreTrainedModel, StoppingCriteriaList
from transformers.generation import GenerationMode
from transformers.utils import ModelOutput

from .._utils.devices import without_cudnn_attention
from .._utils.patching import patched

# Looking at which rows have finished makes the host wait for the device.
_TOKENS_BETWEEN_LOOKS = 8
_ROW_INPUTS = ("input_ids", "attention_mask", "position_ids")
# These are named as texts, because older releases of transformers lack the last.
_PLAIN_LAYERS = ("DynamicLayer", "DynamicSlidingWindowLayer", "DummyLayer")
_FIXED_ROPE = {"default", "linear", "llama3", "proportional", "yarn"}


@contextmanager
def dropping_finished_rows(causal_lm: PreTrainedModel) -> Iterator[None]:
    """Speeds up any calls of `generate` in the block. A model or a decoding that it does not know keeps all rows."""
    # A model that also reads images may keep other state for each row.
    is_text_only = causal_lm.config.get_text_config() is causal_lm.config
    head = causal_lm.get_output_embeddings()
    if not is_text_only or head is None or length_dependent_rope(causal_lm.config):
        yield
        return
    rows = _UnfinishedRows(causal_lm._get_stopping_criteria)
    with (
        patched(causal_lm, _get_stopping_criteria=rows.start),
        causal_lm.base_model.register_forward_pre_hook(rows.before_backbone, with_kwargs=True),
        causal_lm.base_model.register_forward_hook(rows.after_backbone, always_call=True),
        head.register_forward_pre_hook(rows.before_head),
        head.register_forward_hook(rows.after_head),
    ):
        yield


def length_dependent_rope(config: PreTrainedConfig) -> list[str]:
    """The model's kinds of rotary positions that change with the batch's longest row."""
    rope = getattr(config.get_text_config(), "rope_parameters", None) or {}
    kinds = {part.get("rope_type", "default") for part in (rope, *rope.values()) if isinstance(part, dict)}
    return sorted(kinds - _FIXED_ROPE)


class _WatchedCriteria(StoppingCriteriaList):
    """Remembers which rows `generate` has stopped, for whatever reason."""

    is_finished: Tensor | None = None
    tokens = 0

    def __call__(self, *args: object, **kwargs: object) -> Tensor:
        is_done: Tensor = super().__call__(*args, **kwargs)
        self.is_finished = is_done if self.is_finished is None else self.is_finished | is_done
        self.tokens += 1
        return is_done


class _UnfinishedRows:
    """The hooks, and what they know of the call of `generate` that is under way."""

    def __init__(self, make_criteria: Callable[..., StoppingCriteriaList]) -> None:
        self._make_criteria = make_criteria
        self._criteria: _WatchedCriteria | None = None
        self._cache: DynamicCache | None = None
        # Once some rows have left, this says where the cache's rows stand in the whole batch.
        self._rows: Tensor | None = None
        # During a pass with fewer rows, this is the size of the whole batch. Otherwise it is 0.
        self._size = 0
        self._during_pass = ExitStack()

    def start(self, generation_config: GenerationConfig, **arguments: object) -> StoppingCriteriaList:
        """`generate` calls this once, with all its settings resolved."""
        criteria = self._make_criteria(generation_config=generation_config, **arguments)
        self._criteria = None
        self._cache = None
        self._rows = None
        is_plain = generation_config.get_generation_mode() in (GenerationMode.SAMPLE, GenerationMode.GREEDY_SEARCH)
        pads_finished_rows = any(hasattr(criterion, "eos_token_id") for criterion in criteria)
        if not is_plain or not pads_finished_rows or generation_config.return_dict_in_generate:
            return criteria
        self._criteria = _WatchedCriteria(criteria)
        return self._criteria

    def before_backbone(
        self, module: nn.Module, args: tuple[Tensor, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Tensor, ...], dict[str, Any]] | None:
        self._size = 0
        cache = next((value for value in kwargs.values() if type(value) is DynamicCache), None)
        if self._criteria is None or cache is None:
            return None
        if self._cache is None:
            self._cache = cache
        # Classifier-free guidance makes a second pass with another cache, which we leave alone.
        if cache is not self._cache:
            return None
        # GPT-2 passes its ids by position.
        if len(args) == 1:
            kwargs = kwargs | {"input_ids": args[0]}
            args = ()
        is_finished = self._criteria.is_finished
        is_due = self._criteria.tokens % _TOKENS_BETWEEN_LOOKS == 0
        if is_finished is not None and is_due and not args and _can_drop_rows(cache, kwargs):
            self._drop(cache, is_finished)
        if self._rows is None:
            return None
        self._size = len(kwargs["input_ids"])
        # cuDNN plans each new shape for about a second, so it sees only those that it would see with all rows.
        self._during_pass.enter_context(without_cudnn_attention())
        return args, kwargs | {name: self._unfinished(kwargs[name]) for name in _ROW_INPUTS if name in kwargs}

    def after_backbone(self, module: nn.Module, args: tuple[Tensor, ...], output: ModelOutput | None) -> None:
        self._during_pass.close()
        if self._size and output is not None:
            output["last_hidden_state"] = self._with_all_rows(output.last_hidden_state)

    def before_head(self, module: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor | None, ...] | None:
        return (self._unfinished(args[0]), *args[1:]) if self._size else None

    def after_head(self, module: nn.Module, args: tuple[Tensor, ...], logits: Tensor) -> Tensor | None:
        return self._with_all_rows(logits) if self._size else None

    def _drop(self, cache: DynamicCache, is_finished: Tensor) -> None:
        rows = torch.arange(len(is_finished), device=is_finished.device) if self._rows is None else self._rows
        staying = (~is_finished[rows]).nonzero()[:, 0]
        # The last rows stay, because a sharded rank goes on making passes until all ranks have finished.
        if 0 < len(staying) < len(rows):
            cache.reorder_cache(staying)
            self._rows = rows[staying]

    def _unfinished(self, values: Tensor | None) -> Tensor | None:
        assert self._rows is not None
        # One row of positions may stand for all rows.
        if values is None or len(values) != self._size:
            return values
        return values.index_select(0, self._rows.to(values.device))

    def _with_all_rows(self, values: Tensor) -> Tensor:
        """A finished row gets zeros. `generate` samples from them, and then writes padding instead."""
        assert self._rows is not None
        return values.new_zeros(self._size, *values.shape[1:]).index_copy_(0, self._rows.to(values.device), values)


def _can_drop_rows(cache: DynamicCache, inputs: dict[str, Any]) -> bool:
    """Whether the cache and the inputs that we know hold all that the model keeps for each row."""
    if any(type(layer).__name__ not in _PLAIN_LAYERS for layer in cache.layers) or cache.offloading:
        return False
    for name, value in inputs.items():
        is_per_row = isinstance(value, Tensor) and value.dim() > 1
        if value is not None and is_per_row != (name in _ROW_INPUTS):
            return False
    return inputs.get("input_ids") is not None
