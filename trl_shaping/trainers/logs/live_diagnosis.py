"""`diagnose_while_training`: one line in the log when a trouble first shows."""

import logging
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ..._utils.errors import printable
from ...rollouts.log import StoredBatch
from ...symptoms.counts import Symptoms
from ...symptoms.troubles import TROUBLES, judge_troubles

logger = logging.getLogger(__name__)

TIME_SHARE = 0.005  # of the training time so far, beyond which a batch is passed over


class TroubleWatch:
    """Reads each batch as it is logged. `history` is the list to which TRL adds its logs."""

    def __init__(self, args: Any, history: Sequence[Mapping[str, Any]]) -> None:
        self._run, self._history = args.output_dir, history
        self._symptoms = Symptoms(args.max_completion_length)
        self._named: set[tuple[str, str | None]] = set()
        self._start, self._spent = time.monotonic(), 0.0

    def look_at(self, file: Path) -> None:
        now = time.monotonic()
        if self._spent > TIME_SHARE * (now - self._start):
            return
        self._symptoms.add(batch := StoredBatch(file))
        for source in [None, *self._symptoms.sources]:
            counts = self._symptoms.table(() if source else self._history, source)
            for name, (is_found, evidence) in judge_troubles(counts).items():
                if is_found and self._named.isdisjoint({(name, None), (name, source)}):
                    self._named.add((name, source))
                    place = f"At step {batch.step}" + f", in the source {source}" * bool(source)
                    remedy = TROUBLES[name].remedy or f"For what to try, run: trl-shaping diagnose {self._run}"
                    logger.warning("%s", printable(f"{place}: {TROUBLES[name].title}. {evidence} {remedy}"))
        self._spent += time.monotonic() - now
