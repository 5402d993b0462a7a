"""What `replay` returns. It holds the advantages, and reads the rollouts' texts only when they are asked for."""

import math
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from .._utils.files import atomic_write
from ..rollouts.run import PathLike, Run

TURN_VALUES = pa.list_(pa.float32())


class ReplayedRollouts(NamedTuple):
    run: Run
    # Each column has an array for each batch.
    advantages: dict[str, list[NDArray[np.float32]]]
    # These are kept by column and then by the batch's number, since only some batches have turns.
    turn_advantages: dict[str, dict[int, pa.Array]]

    def tables(self, doing: str) -> Iterator[pa.Table]:
        for number, batch in enumerate(self.run.batches(doing)):
            table = batch.table()
            table = table.drop_columns([name for name in table.column_names if self._is_replayed(name)])
            for name, values in self.advantages.items():
                table = table.append_column(name, pa.array(values[number]))
            for name, lists in self.turn_advantages.items():
                table = table.append_column(name, lists.get(number, pa.nulls(len(table), TURN_VALUES)))
            yield table

    def empty(self) -> pa.Table:
        """A table with no rows and the columns of every batch, since a method's columns may be missing from some."""
        stored = pa.unify_schemas([batch.schema for batch in self.run.batches("Opening")])
        added = dict.fromkeys(self.advantages, pa.float32()) | dict.fromkeys(self.turn_advantages, TURN_VALUES)
        return pa.schema([*(field for field in stored if field.name not in added), *added.items()]).empty_table()

    def _is_replayed(self, name: str) -> bool:
        return name in self.advantages or name in self.turn_advantages


class Replay:
    """What `replay` gives. Printed, it is the summary.

    Args:
        replayed: The log and the new advantages, from which `rollouts` is made.
        summary: A row for each label, with `sign_flips`, `inverted_groups`, `k_eff` and `max_advantage`. For a run's
            log, `max_change` is the largest difference from the advantages that were trained on.
        left_out: For each default method that could not be replayed, the reason.
    """

    def __init__(self, summary: pd.DataFrame, replayed: ReplayedRollouts, left_out: dict[str, str]) -> None:
        self.summary = summary
        self.left_out = left_out
        self._replayed = replayed

    @cached_property
    def rollouts(self) -> pd.DataFrame:
        """The stored rows, with a column `advantage/<label>` for each label.

        A label with a method for turns has `turn_advantages/<label>` too. The whole log is read into memory when you
        first use this, so for a large one use `save`.
        """
        tables = [self._replayed.empty(), *self._replayed.tables("Reading")]
        return pa.concat_tables(tables, promote_options="default").to_pandas()

    def save(self, file: PathLike) -> None:
        """Write `rollouts` to a Parquet file, one batch at a time."""
        empty = self._replayed.empty()
        with (
            atomic_write(Path(file).expanduser()) as unfinished,
            pq.ParquetWriter(unfinished, empty.schema, compression="zstd", write_statistics=["step"]) as writer,
        ):
            for table in self._replayed.tables("Saving"):
                writer.write_table(pa.concat_tables([empty, table], promote_options="default"))

    def __getstate__(self) -> dict[str, Any]:
        # A pickle must not depend on the log's files.
        self._replayed.run.hold_if_under(math.inf)
        return vars(self)

    def __repr__(self) -> str:
        formats = {"sign_flips": "{:.1%}".format, "inverted_groups": "{:.1%}".format, "max_change": "{:.4f}".format}
        table = self.summary.to_string(formatters=formats, float_format="{:.2f}".format)
        return "\n".join([table, *(f"Left out: {label} {reason}" for label, reason in self.left_out.items())])
