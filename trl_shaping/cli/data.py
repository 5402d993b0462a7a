"""`trl-shaping data`: a task's counts, and some of its prompts as a model would get them."""

import argparse
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from .._utils.errors import printable
from .._utils.yaml_text import inline_mapping

if TYPE_CHECKING:
    from datasets import Dataset


def run(parser: argparse.ArgumentParser, arguments: Sequence[str]) -> None:
    add = parser.add_argument
    add("task", nargs="?", help="A known task, a Hub id or a file. With none, the known tasks are listed.")
    add("--path", help="A local copy of a known task.")
    add("--options", help="Those of load_task, such as '{chat: false, columns: {question: Frage}}'.")
    add("--split", help="Only this split.")
    add("--show", type=int, default=3, help="How many rows to print. By default %(default)s.")
    args = parser.parse_args(arguments)
    from ..tasks.catalogue import TASKS
    from ..tasks.splits import load_every_split

    if args.task is None:
        print("\n".join(TASKS))
        return
    splits = load_every_split(args.task, args.split, args.path, inline_mapping("--options", args.options))
    lines = [f"{name}: {_counts(rows)}" for name, rows in splits.items()]
    rows = next(iter(splits.values()))
    lines.append(f"Columns: {', '.join(rows.column_names)}")
    shown = min(max(args.show, 0), len(rows))
    for number, row in enumerate(rows.select(range(shown)), start=1):
        lines.append(f"\n--- Row {number}\n{_rendered(row['prompt'])}")
        for column in ("reasoning", "answer"):
            if row.get(column) is not None:
                lines.append(f"[{column}] {row[column]}")
    print(printable("\n".join(lines)))


def _counts(rows: "Dataset") -> str:
    # A list of messages cannot be hashed, but its `repr` can.
    distinct = len(set(map(repr, rows["prompt"])))
    counts = f"{len(rows):,} rows, {distinct:,} distinct prompts"
    if "answer" not in rows.column_names:
        return f"{counts}, no answers"
    common = Counter(map(str, rows["answer"])).most_common(3)
    listed = "; ".join(f"{answer:.30} ({count:,})" for answer, count in common)
    return f"{counts}. Commonest answers: {listed}"


def _rendered(prompt: str | list[dict[str, Any]]) -> str:
    # This is imported here, or every command would wait for it.
    from ..answers.transcript import message_text

    if isinstance(prompt, str):
        return prompt
    return "\n".join(f"[{message['role']}] {message_text(message)}" for message in prompt)
