"""From another trainer's files to a rollout log of ours."""

import math
import shutil
import tempfile
import weakref
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np
from tqdm.auto import tqdm

from ..._utils.errors import InputError, require_known
from ...answers.golds import gold_as_text
from ...answers.identity import AnswerReader, MathAnswer, answer_as_text
from ...answers.parts import with_tool_use
from ..log import REWARD_PREFIX, batch_files, guessed_header, text_array, write_batch
from ..run import Run
from .layouts import is_trls_file
from .rows import USUAL_NAMES, Group, read_groups
from .survey import survey
from .trl_files import training_files

_SURVEYED_FILES = 8


def import_rollouts(
    run: Run, files: Sequence[Path], columns: Mapping[str, object], read_answer: AnswerReader, decimal: str | None
) -> None:
    """Turns the files, one at a time, into a rollout log in a temporary folder that lasts as long as the run."""
    for role in columns:
        require_known("column role", role, USUAL_NAMES)
    require_known("decimal mark", decimal or ".", (".", ","))
    if run.path.is_dir() and is_trls_file(files[0]):
        files = training_files(files, run.history, run.warn)
    if not files:
        return
    read = lru_cache(1)(partial(read_groups, columns=columns, decimal=decimal, logged_rewards=run.history.reward_names))
    found = survey(map(read, files[:: math.ceil(len(files) / _SURVEYED_FILES)]), run.history, run.warn)

    folder = Path(tempfile.mkdtemp())
    weakref.finalize(run, shutil.rmtree, folder, ignore_errors=True)
    sizes: Counter[int] = Counter()
    # The warning below shows the prompt of the first group that has only one rollout.
    lone = ""
    agrees = True
    for file in map(read, tqdm(files, f"Reading {run.path.name}", unit="file", delay=1, leave=False)):
        weights = found.weights_for(file, run.history)
        groups = list(_of_size(file.groups, found.group_size))
        for group in groups:
            for rollout in group:
                rollout["reward"] = _total(rollout, weights)
        agrees = agrees and _advantages_agree(groups)
        lone = lone or next((group[0]["prompt"] for group in groups if len(group) == 1), "")
        _write_batches(folder, groups, weights, sizes.total(), read_answer)
        sizes.update(map(len, groups))
    if max(sizes, default=1) == 1:
        raise InputError(
            f"Every group of '{run.path}' has one rollout. Give lists of completions, or a 'group' column."
        )
    if not agrees:
        run.warn(
            f"The advantages in '{run.path}' are not GRPO's for the rewards that were read. Unless the run shaped "
            "them, give its reward columns with their weights, as in '{reward: {accuracy: 1, format: 0.5}}'."
        )
    if sizes[1]:
        run.warn(f"{sizes[1]} group(s) of '{run.path}' have one rollout, such as that of {lone!r:.60}.")
    written = batch_files(folder)
    run.take_files(written.values())
    run.total_steps = max(written)[0] + 1
    run.found_weights = found.weights


def _of_size(groups: Iterable[Group], size: int | None) -> Iterator[Group]:
    """Splits the rollouts of one prompt text, if they are really several groups."""
    for group in groups:
        step = size if size and len(group) % size == 0 else len(group)
        for start in range(0, len(group), step):
            yield group[start : start + step]


def _total(rollout: Mapping[str, Any], weights: Mapping[str, float]) -> float:
    """The rollout's weighted reward. As in TRL, None counts as 0 unless every reward gives it."""
    scores = [weight * rollout[REWARD_PREFIX + name] for name, weight in weights.items()]
    given = [score for score in scores if not math.isnan(score)]
    return float(sum(given)) if given else math.nan


def _write_batches(
    folder: Path, groups: list[Group], weights: Mapping[str, float], first: int, read_answer: AnswerReader
) -> None:
    """Writes a batch for each step and size of group. The groups are numbered from `first`."""
    by_batch: dict[tuple[int, int], list[dict[str, Any]]] = defaultdict(list)
    for number, group in enumerate(groups, start=first):
        by_batch[group[0]["step"], len(group)] += [rollout | {"group": number} for rollout in group]
    has_advantages = any(not math.isnan(row["logged_advantage"]) for group in groups for row in group)
    for number, ((step, size), rollouts) in enumerate(sorted(by_batch.items()), start=first):
        values = {name: [row[name] for row in rollouts] for name in rollouts[0]}
        if not has_advantages:
            del values["logged_advantage"]
        answers = [read_answer(row["completion"], row["gold"], row["prompt"]).answer for row in rollouts]
        values["answer"] = list(map(answer_as_text, answers))
        values["completion"] = list(map(with_tool_use, values["completion"]))
        values["gold"] = [None if gold is None else gold_as_text(gold) for gold in values["gold"]]
        texts = {name: text_array(values[name]) for name in ("prompt", "completion", "gold", "answer")}
        are_maths = any(isinstance(answer, MathAnswer) for answer in answers)
        header = guessed_header(weights, group_size=size, answers_are_maths=are_maths, is_imported=True)
        write_batch(folder, step, number, values | texts, header)


def _advantages_agree(groups: Iterable[Group]) -> bool:
    """In GRPO a group's advantages are its centred rewards times one factor, so a log can check its own rewards."""
    for group in groups:
        pairs = np.array([(rollout["reward"], rollout["logged_advantage"]) for rollout in group])
        rewards, advantages = pairs[~np.isnan(pairs).any(1)].T
        has_spread = len(rewards) > 1 and np.ptp(advantages) + np.ptp(rewards) > 1e-2
        if has_spread and not np.allclose(_direction(rewards), _direction(advantages), atol=1e-2):
            return False
    return True


def _direction(values: np.ndarray) -> np.ndarray:
    """The values less their mean, scaled so that the largest in size is 1."""
    centred = values - values.mean()
    return centred / max(np.abs(centred).max(), 1e-9)
