"""Prompts for rows that have a question instead."""

from datasets import Dataset

from .._names import InputError, require_column
from .rows import choice_prompt, math_item


def with_prompts(rows: Dataset, source: str) -> Dataset:
    """Rows in TRL's layout as they are. Others get a chat prompt from their `question`, and `options` if any."""
    require_column(["prompt", "question"], rows.column_names, f"'{source}'")
    column = "prompt" if "prompt" in rows.column_names else "question"
    for number, value in enumerate(rows[column], start=1):
        if not value or not isinstance(value, str if column == "question" else str | list):
            raise InputError(f"'{source}', row {number}: the {column} is empty or is not text.")
    if column == "prompt":
        return rows
    prompts = []
    for number, row in enumerate(rows, start=1):
        options = row.get("options")
        if options is not None and not (isinstance(options, list) and 1 < len(options) <= 26):
            raise InputError(f"'{source}', row {number}: the options must be a list of 2 to 26 texts.")
        text = choice_prompt(row["question"], options) if options else math_item(row["question"], "").prompt
        prompts.append([{"role": "user", "content": text}])
    return rows.add_column("prompt", prompts)
