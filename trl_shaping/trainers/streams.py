"""Keeping the groups of an iterable data set whole on several ranks."""

from collections.abc import Iterator

import datasets
from torch.utils.data import IterableDataset

from ..rollouts.record import Row


def one_stream(dataset: object, ranks: int) -> object:
    """The data set in a form that accelerate cannot split by file.

    TRL orders a stream so that the ranks' batches, side by side, are whole groups. If the stream has a file for each
    rank, accelerate gives each rank its own files, and a group that spans ranks would mix prompts.
    """
    has_file_per_rank = isinstance(dataset, datasets.IterableDataset) and 1 < ranks <= dataset.num_shards
    return _Unsharded(dataset) if has_file_per_rank else dataset


class _Unsharded(IterableDataset[Row]):
    def __init__(self, rows: datasets.IterableDataset) -> None:
        self._rows = rows

    def __iter__(self) -> Iterator[Row]:
        return iter(self._rows)

    def set_epoch(self, epoch: int) -> None:
        self._rows.set_epoch(epoch)
