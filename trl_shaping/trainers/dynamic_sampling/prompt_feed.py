"""The training prompts in TRL's order, for a run that draws more batches of them than it takes steps."""

import copy
from collections.abc import Callable, Iterator
from itertools import count, islice
from typing import Any

import datasets
from torch.utils.data import BatchSampler, Sampler
from trl import GRPOConfig

from ..._utils.errors import InputError
from ..._utils.ranks import rank, world_size

Rows = list[dict[str, Any]]


class PromptFeed:
    """Gives this rank's rows of one generation batch after another, epoch after epoch.

    A second data loader would not do: it draws from the global random state, and tells accelerate when an epoch ends.

    Attributes:
        batches_drawn: The position in the data, which a checkpoint saves.
    """

    def __init__(
        self,
        dataset: datasets.Dataset | datasets.IterableDataset,
        make_sampler: Callable[[], Sampler[int]],
        args: GRPOConfig,
        batches_drawn: int,
    ) -> None:
        self._dataset = dataset
        self._args = args
        self._sampler: Any = None if isinstance(dataset, datasets.IterableDataset) else make_sampler()
        self._batches = islice(self._all_batches(), batches_drawn, None)
        self.batches_drawn = batches_drawn

    def draw(self) -> Rows:
        batch = next(self._batches)
        self.batches_drawn += 1
        share = len(batch) // world_size()
        local = batch[rank() * share : (rank() + 1) * share]
        # TRL writes into the rows, so each rollout needs its own.
        return [copy.deepcopy(item) if self._sampler is None else self._dataset[item] for item in local]

    def _all_batches(self) -> Iterator[list[Any]]:
        """All ranks' batches, which hold a stream's row or a data set's row number for each rollout."""
        for epoch in count():
            batch = None
            batches = self._stream_epoch(epoch) if self._sampler is None else self._sampler_epoch(epoch)
            for batch in batches:
                yield batch
            if batch is None:
                raise InputError("The training data has too few prompts for one generation batch.")

    def _sampler_epoch(self, epoch: int) -> Iterator[list[int]]:
        args = self._args
        if hasattr(self._sampler, "set_epoch"):
            self._sampler.set_epoch(epoch)
        batches = BatchSampler(self._sampler, args.generation_batch_size, drop_last=True)
        # TRL's sampler repeats each batch this often, and we need it once.
        return islice(batches, 0, None, args.num_iterations * args.steps_per_generation)

    def _stream_epoch(self, epoch: int) -> Iterator[list[Any]]:
        args = self._args
        stream = self._dataset.shuffle(seed=args.seed) if args.shuffle_dataset else copy.copy(self._dataset)
        stream.set_epoch(epoch)
        for rows in BatchSampler(stream, args.generation_batch_size // args.num_generations, drop_last=True):
            yield [row for row in rows for _ in range(args.num_generations)]
