"""DAPO-Math-17k (Yu et al., 2025) and GSM8K (Cobbe et al., 2021)."""

import logging
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from datasets import Dataset
from tqdm.auto import tqdm

from .._names import InputError, require_column
from ..answers.math_extraction import gold_math_answer
from .rows import Item, math_item, require_split
from .sources import read_hub, read_local_copy

logger = logging.getLogger(__name__)

DAPO_HUB_ID = "BytedTsinghua-SIA/DAPO-Math-17k"
GSM8K_HUB_ID = "openai/gsm8k"

_DAPO_INSTRUCTIONS = re.compile(
    r"\ASolve the following math problem step by step\.[^\n]*\n\n|\n\nRemember to put your answer [^\n]*\Z"
)
_CALCULATOR_NOTE = re.compile(r"<<[^<>]*>>")


def load_dapo_math(split: str, path: Path | None) -> list[Item]:
    """Each distinct problem once, without those whose copies have different golds."""
    require_split("dapo_math", split, ("train",))
    data = read_hub(DAPO_HUB_ID, split) if path is None else read_local_copy(path, "dapo", split, only_split=True)
    golds = defaultdict(set)
    for prompt, gold in _rows(data, "dapo_math", ("prompt",), ("reward_model", "solution", "answer")):
        golds[prompt if isinstance(prompt, str) else prompt[-1]["content"]].add(gold_math_answer(gold))
    items = [math_item(_DAPO_INSTRUCTIONS.sub("", text), *gold) for text, gold in golds.items() if len(gold) == 1]
    if len(items) < len(golds):
        logger.warning("dapo_math: left out %d problems whose copies have different golds.", len(golds) - len(items))
    return items


def load_gsm8k(split: str, path: Path | None) -> list[Item]:
    require_split("gsm8k", split, ("train", "test"))
    data = read_hub(GSM8K_HUB_ID, split, "main") if path is None else read_local_copy(path, "gsm8k", split)
    items = []
    for number, (question, solution) in enumerate(_rows(data, "gsm8k", ("question",), ("answer",)), start=1):
        reasoning, marker, gold = str(solution).rpartition("####")
        if not (marker and gold.strip()):
            raise InputError(f"gsm8k, row {number} of '{path or GSM8K_HUB_ID}': the answer has no gold after '####'.")
        items.append(math_item(question, gold.strip().replace(",", ""), _CALCULATOR_NOTE.sub("", reasoning).strip()))
    return items


def _rows(data: Dataset, task: str, *wanted: tuple[str, ...]) -> Iterator[tuple[Any, ...]]:
    """For each tuple of names, the values of the first that is a column."""
    for names in wanted:
        require_column(names, data.column_names, task)
    columns = [next(name for name in names if name in data.column_names) for names in wanted]
    batches = data.select_columns(columns).iter(batch_size=10_000)
    rows = (row for batch in batches for row in zip(*(batch[column] for column in columns), strict=True))
    for number, row in enumerate(tqdm(rows, desc=f"Reading {task}", total=len(data), delay=2), start=1):
        if empty := [column for column, value in zip(columns, row, strict=True) if value in (None, "", [])]:
            raise InputError(f"{task}, row {number}: '{empty[0]}' is empty.")
        yield row
