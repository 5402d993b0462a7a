"""The tasks that are known by name."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from .._utils.errors import InputError
from .files import is_saved_dataset, local_files, read_file, read_hub
from .mctaco import load_mctaco
from .number_sets import load_number_sets
from .published import choice_items, dapo_items, gsm8k_items, math_items, mmlu_multi_items
from .rows import Item
from .sums import load_sums

logger = logging.getLogger(__name__)

# LUFFY's file of this name holds all six maths sets.
_LUFFY = "validall"


@dataclass(frozen=True)
class Task:
    """A task, and where its tables are.

    Attributes:
        read: From the tables and the split to the items. With no `hub`, from the split and the local copy.
        sizes: The published number of rows of each split, where it is fixed. The first split is the default.
        hub: The id, the config, and the Hub's split if all of ours are in one.
        keywords: What its files' names hold, without punctuation, in order of preference.
        files: How many files a split may be published in.
    """

    read: Callable[..., list[Item]]
    sizes: Mapping[str, int | None] = field(default_factory=lambda: {"train": None, "test": None})
    hub: tuple[str, str | None, str | None] | None = None
    keywords: tuple[str, ...] = ()
    files: int = 1
    has_one_answer: bool = False

    def items(self, name: str, split: str, path: Path | None, **options: object) -> list[Item]:
        if self.hub is None:
            return self.read(split, path, **options)
        hub_id, config, hub_split = self.hub
        if path is None:
            tables = read_hub(hub_id, hub_split or split, config)
        elif is_saved_dataset(path):
            tables = read_hub(str(path), hub_split or split)
        else:
            foreign = {word for task in TASKS.values() for word in task.keywords} - set(self.keywords)
            files = local_files(path, self.keywords, None if hub_split else split, foreign)
            if len(files) > self.files or len({file.suffix for file in files}) > 1:
                raise InputError(f"'{path}' holds several files that could be {name}: {', '.join(map(str, files))}.")
            tables = list(map(read_file, files))
        items = self.read(tables, split, **options)
        if items and self.sizes[split] not in (None, len(items)):
            logger.warning("%s has %d rows here, but %d in the papers.", name, len(items), self.sizes[split])
        return items


def _maths(size: int, hub_id: str, hub_split: str, luffy_name: str, *keywords: str, files: int = 1) -> Task:
    read = partial(math_items, data_source=luffy_name)
    return Task(read, {"test": size}, (hub_id, None, hub_split), (*keywords, _LUFFY), files)


def _one_choice(size: int, hub_id: str, config: str | None, *keywords: str) -> Task:
    return Task(choice_items, {"test": size}, (hub_id, config, "test"), keywords, has_one_answer=True)


TASKS = {
    "mctaco": Task(load_mctaco, keywords=("mctaco",)),
    "mmlu_multi": Task(
        mmlu_multi_items, {"train": 2000, "test": 1000}, ("Obsismc/mmlu-multi_answers", None, "train"), ("mmlumulti",)
    ),
    "dapo_math": Task(dapo_items, {"train": 17_391}, ("BytedTsinghua-SIA/DAPO-Math-17k", None, "train"), ("dapo",)),
    "gsm8k": Task(gsm8k_items, hub=("openai/gsm8k", "main", None), keywords=("gsm8k",)),
    "aime24": _maths(30, "HuggingFaceH4/aime_2024", "train", "aime", "aime24", "aime2024"),
    "aime25": _maths(30, "math-ai/aime25", "test", "aime25", "aime25", "aime2025", files=2),
    "amc": _maths(83, "AI-MO/aimo-validation-amc", "train", "amc", "amc"),
    "math500": _maths(500, "HuggingFaceH4/MATH-500", "test", "math", "math500"),
    "minerva": _maths(272, "math-ai/minervamath", "test", "minerva", "minerva"),
    "olympiadbench": _maths(675, "math-ai/olympiadbench", "test", "olympiad_bench", "olympiad"),
    "arc_challenge": _one_choice(1172, "allenai/ai2_arc", "ARC-Challenge", "arcchallenge", "arcc"),
    "mmlu_pro": _one_choice(12_032, "TIGER-Lab/MMLU-Pro", None, "mmlupro"),
    "number_sets": Task(load_number_sets),
    "number_sets_hard": Task(partial(load_number_sets, is_hard=True)),
    "sums": Task(load_sums),
}
