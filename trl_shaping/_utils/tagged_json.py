"""Python's containers, tensors and arrays as JSON that gives the same types back. Unlike a pickle, it runs no code."""

import base64
from collections import Counter, OrderedDict, defaultdict, deque
from typing import Any

import numpy as np
import safetensors.numpy
import safetensors.torch
import torch

_KINDS: dict[str, Any] = {
    kind.__name__: kind for kind in (list, tuple, set, frozenset, deque, dict, Counter, OrderedDict, defaultdict)
}
_FACTORIES = _KINDS | {"int": int, "float": float}


def to_tagged(value: Any) -> Any:
    """The value as JSON data that names each container's type. Any other type of object raises a TypeError."""
    if isinstance(value, np.generic):
        value = value.item()
    kind = type(value).__name__
    if value is None or type(value) in (str, int, float, bool):
        return value
    if isinstance(value, torch.Tensor):
        return {"tensor": _as_text(safetensors.torch.save({"": value.detach().cpu().contiguous()}))}
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        return {"array": _as_text(safetensors.numpy.save({"": value.copy()}))}
    if isinstance(value, bytes):
        return {"bytes": _as_text(value)}
    factory = getattr(value, "default_factory", int)
    if _KINDS.get(kind) is not type(value) or factory not in _FACTORIES.values():
        description = kind if factory is int else f"{kind} of {factory!r}"
        raise TypeError(f"a {description} cannot be saved")
    tagged: dict[str, object] = {}
    if isinstance(value, dict):
        tagged[kind] = [[to_tagged(key), to_tagged(part)] for key, part in value.items()]
    else:
        tagged[kind] = list(map(to_tagged, value))
    if kind == "deque":
        tagged["maxlen"] = value.maxlen
    if kind == "defaultdict":
        tagged["factory"] = factory.__name__
    return tagged


def from_tagged(data: object) -> Any:
    if not isinstance(data, dict):
        return data
    kind, content = next(iter(data.items()))
    if kind == "tensor":
        return safetensors.torch.load(base64.b64decode(content))[""].clone()
    if kind == "array":
        return safetensors.numpy.load(base64.b64decode(content))[""].copy()
    if kind == "bytes":
        return base64.b64decode(content)
    if not issubclass(_KINDS[kind], dict):
        items = map(from_tagged, content)
        return deque(items, data["maxlen"]) if kind == "deque" else _KINDS[kind](items)
    mapping = {from_tagged(key): from_tagged(part) for key, part in content}
    return defaultdict(_FACTORIES[data["factory"]], mapping) if kind == "defaultdict" else _KINDS[kind](mapping)


def _as_text(data: bytes) -> str:
    return base64.b64encode(data).decode()
