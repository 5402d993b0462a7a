"""Keeping the columns of `log_extra` on their rows, where a reward function sees only a part of each batch."""

from collections.abc import Callable, Mapping
from typing import Any

from ..._utils.ranks import gather


class ExtraColumns:
    """TRL appends each batch's values to a column of its table, so a column needs a value for every rollout."""

    def __init__(self) -> None:
        self._names: set[str] = set()

    def log(
        self,
        columns: Mapping[str, list[Any]],
        count: int,
        table: Mapping[str, Any],
        log_extra: Callable[[str, list[Any]], None],
    ) -> None:
        """Logs this rank's `count` values of each column that any batch has had. Every rank must call this.

        Args:
            table: TRL's logs of completions.
            log_extra: TRL's function of that name.
        """
        for name in sorted(set(gather(list(columns))) - self._names):
            self._names.add(name)
            # The rows of earlier batches get no value in a new column.
            table["extra"][name].extend([None] * len(table["prompt"]))
        for name in self._names:
            log_extra(name, columns.get(name, [None] * count))
