"""What `diagnose` counts in a rollout log. It holds one batch at a time, and reads no prompt or completion."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from .._utils.errors import InputError, require_known
from ..answers.choices import gold_choices
from ..answers.math_grader import spelling_class
from ..methods.scores import Correctness
from ..runs.rollout_log import REWARD_PREFIX
from .measures import correctness_rule
from .runs import Run

_COLUMNS = ("answer", "gold", "reward", "length")
_UNSOUND_BELOW = 0.25  # how far under the best process reward, as a share of it
Rows = Mapping[str, NDArray[Any]]  # columns, shaped [groups, group_size]


def count_symptoms(run: Run, given: Mapping[str, Any]) -> tuple[pd.DataFrame, Correctness | None]:
    """A row of counts for each batch, and the rule by which a rollout was right.

    A count that the log gives no means to take is 0 or has no column.
    `given` has any fields of `Correctness` that take the place of the run's own.
    """
    cap, counts, process_scores = run.record.get("config", {}).get("max_completion_length"), [], []
    for batch in run.batches("Diagnosing"):
        notes, names = batch.notes, batch.reward_names
        rows = {name: batch.grouped(name) for name in (*_COLUMNS, *(REWARD_PREFIX + name for name in names))}
        rule = replace(correctness_rule(batch) or Correctness(""), **given)
        if "reward" in given:
            require_known("correctness_reward", rule.reward, names)
        scores = rows.get(REWARD_PREFIX + rule.reward, batch.unknown())
        right, wrong = scores >= rule.threshold, scores < rule.threshold  # NaN is neither
        counts.append(
            _of_lengths(rows["length"], cap)
            | _of_groups(rows["reward"], right, wrong)
            | _of_answers(rows, right, wrong, notes.get("answers_are_maths", False))
        )
        process = next((name for name in names if "process" in name and name != rule.reward), None)
        process_scores.append(rows[REWARD_PREFIX + process][right] if process else np.empty(0))
    return pd.DataFrame(counts).fillna(0).assign(**_of_process_scores(process_scores)), rule if rule.reward else None


def _of_lengths(lengths: NDArray[Any], cap: int | None) -> dict[str, float]:
    at_cap = {"with_cap": lengths.size, "at_cap": (lengths >= cap).sum()} if cap else {}
    means = lengths.mean(1)
    return {"sampled": len(means), "length": means.sum(), "length_squared": np.square(means).sum(), **at_cap}


def _of_groups(rewards: NDArray[Any], right: NDArray[Any], wrong: NDArray[Any]) -> dict[str, int]:
    is_judged = (right | wrong).sum(1) > 1
    outranked = np.where(wrong, rewards, -np.inf).max(1) > np.where(right, rewards, np.inf).min(1)
    return {
        "groups": is_judged.sum(),
        "all_wrong": (is_judged & ~right.any(1)).sum(),
        "all_right": (is_judged & ~wrong.any(1)).sum(),
        "mixed": (right.any(1) & wrong.any(1)).sum(),
        "outranked": outranked.sum(),
    }


def _of_answers(rows: Rows, right: NDArray[Any], wrong: NDArray[Any], are_maths: bool) -> dict[str, int]:
    is_read = ~pd.isna(rows["answer"])
    counts = Counter({"right": right.sum(), "right_and_read": (right & is_read).sum()})
    counts.update(rollouts=is_read.size, unreadable=(~right & ~is_read).sum())
    for texts, golds, is_right, is_wrong, has_answer in zip(
        rows["answer"], rows["gold"], right, wrong, is_read, strict=True
    ):
        answers = np.array([_by_spelling(text) if are_maths and text else text for text in texts], dtype=object)
        right_copies = Counter(answers[is_right & has_answer]).values()
        counts["right_pairs"] += sum(right_copies) * (sum(right_copies) - 1)
        counts["unlike_pairs"] += sum(right_copies) ** 2 - sum(copies**2 for copies in right_copies)
        if (is_wrong & has_answer).sum() > 1 and not is_right.any():
            most = max(Counter(answers[is_wrong & has_answer]).values())
            counts["repeating" if most > is_wrong.sum() / 2 else "scattered"] += 1
        if not are_maths and len(gold := _options(golds[0])) > 1:
            counts["with_options"] += len(texts)
            counts["partial"] += sum(frozenset() < _options(text) < gold for text in texts[~is_right])
    return dict(counts)


def _of_process_scores(batches: list[NDArray[Any]]) -> dict[str, list[int]]:
    """The best is the 99th percentile, so that one stray score does not set the bar."""
    scores = np.concatenate(batches)
    if np.isnan(scores).all():
        return {}
    best = np.nanquantile(scores, 0.99)
    return {
        "with_process": [np.isfinite(own).sum() for own in batches],
        "unsound": [(own < best - _UNSOUND_BELOW * abs(best)).sum() for own in batches],
    }


_by_spelling = lru_cache(4096)(spelling_class)


@lru_cache(4096)
def _options(text: str | None) -> frozenset[str]:
    try:
        return gold_choices(text)
    except InputError:
        return frozenset()
