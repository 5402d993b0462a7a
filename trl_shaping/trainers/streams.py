"""Keeping the groups of an iterable data set whole on several ranks."""

from collections.abc import Iterator
from typing import Any

import datasets
from torch.utils.data import IterableDataset
from trl import GRPOTrainer


class ReadsOneStream(GRPOTrainer):
    """TRL orders a stream so that the ranks' batches, side by side, are whole groups.

    If the stream has a file for each rank, accelerate gives each rank its own files. A group that spans ranks would
    then mix prompts. So every rank reads the one stream and keeps its share, as it does with a single file.
    """

    def _get_dataloader(self, dataset: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(dataset, datasets.IterableDataset) and 1 < self.accelerator.num_processes <= dataset.num_shards:
            dataset = _Unsharded(dataset)
        return super()._get_dataloader(dataset, *args, **kwargs)


class _Unsharded(IterableDataset[Any]):
    def __init__(self, rows: datasets.IterableDataset) -> None:
        self._rows = rows

    def __iter__(self) -> Iterator[Any]:
        return iter(self._rows)

    def set_epoch(self, epoch: int) -> None:
        self._rows.set_epoch(epoch)
