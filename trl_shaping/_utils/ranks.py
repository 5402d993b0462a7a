"""Talking to the other ranks. Without a process group there is one rank, and nothing is set up."""

import logging
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist

from .devices import sent_to

T = TypeVar("T")


def world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def rank() -> int:
    return dist.get_rank() if world_size() > 1 else 0


def gather(items: list[T]) -> list[T]:
    """Every rank's items, in rank order, which is the order of TRL's batch. Every rank must call this."""
    if world_size() == 1:
        return items
    per_rank: list[Any] = [None] * world_size()
    dist.all_gather_object(per_rank, items)
    return [item for part in per_rank for item in part]


def gather_numbers(values: np.ndarray, device: torch.device) -> np.ndarray:
    """Stacks every rank's array of one shape. It waits for the device once, where `gather` waits eight times."""
    if world_size() == 1:
        return values[None]
    own = sent_to(device, values)
    by_rank = [torch.empty_like(own) for _ in range(world_size())]
    dist.all_gather(by_rank, own)
    return torch.stack(by_rank).cpu().numpy()


def from_first_rank(value: T) -> T:
    """The first rank's value, on every rank. Every rank must call this."""
    holder = [value]
    if world_size() > 1:
        dist.broadcast_object_list(holder)
    return holder[0]


def all_to_all(values: torch.Tensor, sent: list[int], received: list[int]) -> torch.Tensor:
    """Sends `sent[r]` entries of a tensor to rank r, and joins what the ranks send here. Every rank must call this."""
    result = values.new_empty(sum(received), *values.shape[1:])
    dist.all_to_all_single(result, values, received, sent)
    return result


class WarnOnce:
    """Logs each distinct message once, on the first rank."""

    def __init__(self, logger: logging.Logger) -> None:
        self._logger = logger
        self._said: set[str] = set()

    def __call__(self, message: str) -> None:
        if message not in self._said and rank() == 0:
            self._logger.warning(message)
        self._said.add(message)
