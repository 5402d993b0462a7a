"""`trl-shaping data`: a task's counts, and some of its prompts as a model would get them."""

import argparse
import contextlib
from collections import Counter
from collections.abc import Sequence

from datasets import Dataset

from ..answers.transcript import Text, message_text
from ..tasks import load_task
from ..tasks.catalogue import TASKS
from ..tasks.rows import MissingSplitError
from ..tasks.sources import is_file_name
from .yaml_text import inline_mapping


def run(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser("trl-shaping data")
    parser.add_argument("task")
    parser.add_argument("--path", "--dataset_path")
    parser.add_argument("--options", "--dataset_options")
    parser.add_argument("--split")
    parser.add_argument("--show", type=int, default=3)
    args = parser.parse_args(arguments)
    splits = _load(args.task, args.split, args.path, inline_mapping("--options", args.options))
    for name, rows in splits.items():
        print(f"{name}: {_counts(rows)}")
    rows = next(iter(splits.values()))
    print(f"Columns: {', '.join(rows.column_names)}")
    for number, row in enumerate(rows.select(range(min(max(args.show, 0), len(rows)))), start=1):
        print(f"\n--- Row {number}\n{_rendered(row['prompt'])}")
        for column in ("reasoning", "answer"):
            if row.get(column) is not None:
                print(f"[{column}] {row[column]}")


def _load(task: str, split: str | None, path: str | None, options: dict[str, object]) -> dict[str, Dataset]:
    # A single file has no splits, except where a known task makes its own from it.
    is_whole_file = is_file_name(path or "") if task == "gsm8k" else task not in TASKS and is_file_name(task)
    if split or is_whole_file:
        return {split or "all": load_task(task, split, path, **options)}
    splits = {}
    for name in TASKS[task].sizes if task in TASKS else ("train", "validation", "test"):
        with contextlib.suppress(MissingSplitError):
            splits[name] = load_task(task, name, path, **options)
    return splits or {"all": load_task(task, None, path, **options)}  # which says why there is none


def _counts(rows: Dataset) -> str:
    counts = f"{len(rows):,} rows, {len(set(map(repr, rows['prompt']))):,} distinct prompts"
    if "answer" not in rows.column_names:
        return f"{counts}, no answers"
    common = Counter(map(str, rows["answer"])).most_common(3)
    return f"{counts}. Commonest answers: {'; '.join(f'{answer:.30} ({count:,})' for answer, count in common)}"


def _rendered(prompt: Text) -> str:
    if isinstance(prompt, str):
        return prompt
    return "\n".join(f"[{message['role']}] {message_text(message)}" for message in prompt)
