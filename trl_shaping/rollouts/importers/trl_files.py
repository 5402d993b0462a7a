"""Stock TRL's files of completions. It writes its latest batch at each log, whatever that batch was for."""

import json
from collections import defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from ..._utils.errors import InputError
from ...runs.history import History
from ...runs.history_files import Warn
from ...tasks.table import Table


def read_parquet(file: Path) -> Table:
    """Reads with pyarrow. `datasets` takes seconds to import, and would keep a copy of each file in its cache."""
    try:
        table = pq.ParquetFile(file).read(use_threads=False)
    except (OSError, pa.ArrowException) as error:
        raise InputError(f"Cannot read '{file}': {error}") from error
    columns = {}
    for field in table.schema:
        values = table[field.name].to_pylist()
        has_json = "json" in str(field.type)
        columns[field.name] = [_with_json_parsed(value, field.type) for value in values] if has_json else values
    return Table(str(file), columns)


def is_trl_table(names: Sequence[str]) -> bool:
    return list(names[:3]) == ["step", "prompt", "completion"] and names[-1] == "advantage"


def training_files(files: Sequence[Path], history: History, warn: Warn) -> list[Path]:
    """Leaves out a file that is not whole, one that repeats the batch before it, and the batches of evaluations."""
    by_step: dict[int, Path] = {}
    by_last_prompts: dict[int, list[int]] = defaultdict(list)
    last_batch = None
    for file in files:
        try:
            table = read_parquet(file)
        except InputError:
            warn(f"'{file}' is left out, because it is not whole. It may still be being written.")
            continue
        if not is_trl_table(table.names):
            return list(files)
        prompts = list(map(repr, table.column("prompt")))
        batch = hash((*prompts, *map(repr, table.column("completion")), *table.column("advantage")))
        # With num_iterations, TRL trains on one batch for several steps.
        if batch == last_batch:
            continue
        last_batch = batch
        step = next(table.column("step"))
        by_step[step] = file
        # A small evaluation fills only the end of the table.
        last_prompts = tuple(dict.fromkeys(reversed(prompts)))[:2]
        by_last_prompts[hash(last_prompts)].append(step)

    evaluations = set(history.as_logged("eval_reward").steps.tolist())
    unknown = {step for step in by_step if step > history.last_step}
    for steps in by_last_prompts.values():
        if evaluations.intersection(steps) or (not evaluations and _are_periodic(steps, by_step)):
            evaluations |= unknown.intersection(steps)
    if unknown and not evaluations and len(by_last_prompts) == 1 < len(by_step):
        warn("Every file of completions has the same prompts, so they may be an evaluation's and not training's.")
    return [file for step, file in by_step.items() if step not in evaluations]


def _are_periodic(steps: Sequence[int], logged: Collection[int]) -> bool:
    """Each evaluation has the same prompts, so evaluations show even before TRL has saved its metrics."""
    later = [step for step in steps if step > 0]
    if len(later) < 2 or len(steps) == len(logged):
        return False
    due = {step for step in logged if step > 0 and step % later[0] == 0}
    return due <= set(later) <= due | {max(logged)} and len(due) >= 2


def _with_json_parsed(value: Any, kind: pa.DataType) -> Any:
    """TRL stores chat messages as JSON where their fields differ, as an agent's do."""
    if value is None:
        return None
    if isinstance(kind, pa.JsonType):
        return json.loads(value)
    if pa.types.is_list(kind) or pa.types.is_large_list(kind):
        return [_with_json_parsed(item, kind.value_type) for item in value]
    if pa.types.is_struct(kind):
        return {field.name: _with_json_parsed(value[field.name], field.type) for field in kind}
    return value
