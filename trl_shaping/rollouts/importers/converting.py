"""From another trainer's files to a rollout log of ours."""

import logging
import math
import shutil
import tempfile
import weakref
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from tqdm.auto import tqdm

from ..._utils.errors import InputError, require_known
from ...answers.golds import gold_as_text
from ...answers.identity import AnswerReader, MathAnswer, answer_as_text
from ..log import batch_files, guessed_header, text_array, write_batch
from ..run import Run
from .layouts import logged_files, output_dir_of
from .rows import USUAL_NAMES, read_groups

logger = logging.getLogger(__name__)


def read_grouped_files(path: Path, columns: Mapping[str, Any], read_answer: AnswerReader, decimal: str | None) -> Run:
    """Turns the files, one at a time, into a rollout log in a temporary folder that lasts as long as the result."""
    for role in columns:
        require_known("column role", role, USUAL_NAMES)
    require_known("decimal mark", decimal or ".", (".", ","))
    folder = Path(tempfile.mkdtemp())
    sizes: Counter[int] = Counter()
    lone = ""  # the prompt of the first group that has one rollout
    agrees = True
    try:
        for file in tqdm(logged_files(path), f"Reading {path.name}", unit="file", delay=1):
            groups, weights = read_groups(file, columns, decimal)
            agrees = agrees and _advantages_agree(groups)
            lone = lone or next((group[0]["prompt"] for group in groups if len(group) == 1), "")
            _write_batches(folder, groups, weights, sizes.total(), read_answer)
            sizes.update(map(len, groups))
        if max(sizes, default=1) == 1:
            raise InputError(
                f"Every group of '{path}' has one rollout. Give lists of completions, or a 'group' column."
            )
    except BaseException:
        shutil.rmtree(folder)
        raise
    if not agrees:
        logger.warning(
            "The advantages in '%s' are not GRPO's for the rewards that were read. Unless the run shaped them, "
            "give its reward columns with their weights, as in '{reward: {accuracy: 1, format: 0.5}}'.",
            path,
        )
    if sizes[1]:
        logger.warning("%d group(s) of '%s' have one rollout, such as that of %.60r.", sizes[1], path, lone)
    files = batch_files(folder)
    run = Run(path, files.values(), output_dir_of(logged_files(path)[0]), total_steps=max(files)[0] + 1)
    weakref.finalize(run, shutil.rmtree, folder, ignore_errors=True)
    return run


def _write_batches(
    folder: Path,
    groups: list[list[dict[str, Any]]],
    weights: Mapping[str, float],
    first: int,
    read_answer: AnswerReader,
) -> None:
    """A batch for each step and size of group. The groups are numbered from `first`."""
    by_batch: dict[tuple[int, int], list[dict[str, Any]]] = defaultdict(list)
    for number, group in enumerate(groups, start=first):
        by_batch[group[0]["step"], len(group)] += [rollout | {"group": number} for rollout in group]
    unused = ["logged_advantage"] * all(math.isnan(row["logged_advantage"]) for group in groups for row in group)
    for number, ((step, size), rollouts) in enumerate(sorted(by_batch.items()), start=first):
        values = {name: [row[name] for row in rollouts] for name in rollouts[0] if name not in unused}
        answers = [read_answer(row["completion"], row["gold"], row["prompt"]).answer for row in rollouts]
        values["answer"] = list(map(answer_as_text, answers))
        values["gold"] = [None if gold is None else gold_as_text(gold) for gold in values["gold"]]
        texts = {name: text_array(values[name]) for name in ("prompt", "completion", "gold", "answer")}
        are_maths = any(isinstance(answer, MathAnswer) for answer in answers)
        header = guessed_header(weights, group_size=size, answers_are_maths=are_maths, is_imported=True)
        write_batch(folder, step, number, values | texts, header)


def _advantages_agree(groups: Iterable[list[dict[str, Any]]]) -> bool:
    """In GRPO a group's advantages are its centred rewards times one factor, so a log can check its own rewards."""
    for group in groups:
        pairs = np.array([(rollout["reward"], rollout["logged_advantage"]) for rollout in group])
        rewards, advantages = pairs[~np.isnan(pairs).any(1)].T
        if len(rewards) > 1 and np.ptp(advantages) + np.ptp(rewards) > 1e-2:
            centred = [values - values.mean() for values in (rewards, advantages)]
            expected, logged = (values / max(np.abs(values).max(), 1e-9) for values in centred)
            if not np.allclose(expected, logged, atol=1e-2):
                return False
    return True
