"""What is counted in a rollout log. It holds one batch at a time, and reads no prompt or completion."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from .._utils.errors import InputError
from ..answers.choices import gold_choices
from ..answers.math.grader import spelling_class
from ..rollouts.correctness import PROCESS
from ..rollouts.log import REWARD_PREFIX, StoredBatch
from ..runs.history import CUT_OFF_SHARE, LENGTH, LEVEL_SHARE, History, reward_metric
from .reward_rules import SELDOM_GIVEN
from .reward_table import signal_counts

# Reasoning counts as unsound if its process reward is under the best by this share of it.
_UNSOUND_BELOW = 0.25
# Each column is shaped [groups, group_size].
Rows = Mapping[str, np.ndarray]
Mask = NDArray[np.bool_]


class Symptoms:
    """Counts for each source of each batch. A count that the log gives no means to take is 0 or has no column."""

    def __init__(self, max_completion_length: int | None) -> None:
        self._cap = max_completion_length
        self._counts: list[dict[str, float]] = []
        # This has the step and the source of each entry of the counts.
        self._places: list[tuple[int, str | None]] = []
        self._process_scores: list[NDArray[np.floating]] = []
        self._reward_names: dict[str, None] = {}
        # The weights are kept for each step, since they may follow a schedule.
        self._weights: dict[int, Mapping[str, float]] = defaultdict(dict)

    @property
    def sources(self) -> list[str]:
        return sorted({source for _, source in self._places if source is not None})

    def add(self, batch: StoredBatch) -> None:
        header = batch.header
        names = batch.reward_names
        self._reward_names |= dict.fromkeys(names)
        self._weights[batch.step] = header.weights
        columns = {name: batch.grouped(name) for name in ("answer", "gold", "length", "cut_off", "reward")}
        columns |= {REWARD_PREFIX + name: batch.grouped(REWARD_PREFIX + name) for name in names}
        columns["score"], columns["correct"] = batch.judged()
        # Another trainer's weights may be unknown, but its advantages are in the order of the weighted sum.
        columns["total"] = batch.grouped("logged_advantage" if "logged_advantage" in batch.names else "reward")
        judging = header.correctness.rewards if header.correctness else []
        process = [name for name in names if header.roles.get(name) == PROCESS and name not in judging]
        parts: dict[Any, Any] = batch.by_source()
        for source, groups in (parts or {None: slice(None)}).items():
            rows = {name: values[groups] for name, values in columns.items()}
            right = rows["correct"] == 1
            # A rollout with no verdict has NaN, and is neither right nor wrong.
            wrong = rows["correct"] == 0
            by_function = {name: rows[REWARD_PREFIX + name] for name in names}
            self._places.append((batch.step, source))
            self._counts.append(
                _of_lengths(rows, self._cap)
                | _of_rewards(rows, names)
                | _of_groups(rows, right, wrong)
                | _of_answers(rows, right, wrong, header.answers_are_maths)
                | signal_counts(by_function, header.weights, rows["correct"])
            )
            self._process_scores.append(rows[REWARD_PREFIX + process[0]][right] if process else np.empty(0))

    def table(self, source: str | None = None) -> pd.DataFrame:
        """A row for each step, of one source or of all."""
        counts = pd.DataFrame(self._counts, dtype=float).fillna(0).assign(**_of_process_scores(self._process_scores))
        places = pd.DataFrame(self._places, columns=["step", "source"])
        for name in self._reward_names:
            sums = counts[[f"given/{name}", f"due/{name}"]].groupby(places["source"], dropna=False).transform("sum")
            applies = sums[f"given/{name}"] > SELDOM_GIVEN * sums[f"due/{name}"]
            # A reward may rightly be None on the sources that it is not for.
            counts[f"due/{name}"] *= applies | ~applies.any()
        chosen = counts if source is None else counts[places["source"] == source]
        return chosen.groupby(places["step"]).sum()

    def history(self, table: pd.DataFrame) -> History:
        """The metrics that TRL would have logged for the steps of a `table`."""
        ratios = {
            "reward": ("reward_sum", "scored"),
            "accuracy": ("right", "judged"),
            LEVEL_SHARE: ("level", "comparable"),
            LENGTH: ("length", "with_length"),
            CUT_OFF_SHARE: ("at_cap", "with_cap"),
        }
        ratios |= {reward_metric(name): (f"sum/{name}", f"given/{name}") for name in self._reward_names}
        history = History()
        for step, counts in table.to_dict("index").items():
            logs = {name: counts[part] / counts[whole] for name, (part, whole) in ratios.items() if counts.get(whole)}
            if "reward" in logs:
                logs["reward_std"] = max(counts["reward_squares"] / counts["scored"] - logs["reward"] ** 2, 0) ** 0.5
            for name, weight in self._weights[step].items():
                logs[reward_metric(name, "weight")] = weight
                if counts.get(f"given/{name}"):
                    variance = counts[f"squares/{name}"] / counts[f"given/{name}"] - logs[reward_metric(name)] ** 2
                    logs[reward_metric(name, "std")] = max(variance, 0) ** 0.5
            history.add(step, logs)
        return history


def _of_lengths(rows: Rows, cap: int | None) -> dict[str, float]:
    lengths = rows["length"]
    if np.isnan(lengths).any():
        return {}
    counts = {"with_length": lengths.size, "length": lengths.sum()}
    if cap:
        counts["with_cap"] = lengths.size
        counts["at_cap"] = np.where(pd.isna(rows["cut_off"]), lengths >= cap, rows["cut_off"]).sum()
    return counts


def _of_rewards(rows: Rows, names: Sequence[str]) -> dict[str, float]:
    total = rows["reward"].astype(float)
    is_comparable = np.isfinite(total).sum(1) > 1
    counts: dict[str, float] = {
        "scored": np.isfinite(total).sum(),
        "reward_sum": np.nansum(total),
        "reward_squares": np.nansum(total**2),
        "comparable": is_comparable.sum(),
        "level": (is_comparable & ~_varies(rows["total"])).sum(),
    }
    for name in names:
        values = rows[REWARD_PREFIX + name].astype(float)
        counts[f"due/{name}"] = values.size
        counts[f"given/{name}"] = np.isfinite(values).sum()
        counts[f"sum/{name}"] = np.nansum(values)
        counts[f"squares/{name}"] = np.nansum(values**2)
        counts[f"varied/{name}"] = _varies(values).sum()
    return counts


def _varies(values: NDArray[np.floating]) -> Mask:
    """For each group, whether its values differ. `fmax` and `fmin` skip NaN."""
    return np.asarray(np.fmax.reduce(values, 1) > np.fmin.reduce(values, 1))


def _of_groups(rows: Rows, right: Mask, wrong: Mask) -> dict[str, float]:
    is_judged = (right | wrong).sum(1) > 1
    outranked = np.where(wrong, rows["total"], -np.inf).max(1) > np.where(right, rows["total"], np.inf).min(1)
    return {
        "judged": (right | wrong).sum(),
        "groups": is_judged.sum(),
        "graded": _varies(rows["score"]).sum(),
        "all_wrong": (is_judged & ~right.any(1)).sum(),
        "all_right": (is_judged & ~wrong.any(1)).sum(),
        "mixed": (right.any(1) & wrong.any(1)).sum(),
        "outranked": outranked.sum(),
    }


def _of_answers(rows: Rows, right: Mask, wrong: Mask, are_maths: bool) -> dict[str, float]:
    is_read = ~pd.isna(rows["answer"])
    counts = Counter({"right": right.sum(), "right_and_read": (right & is_read).sum(), "read": is_read.sum()})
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
            counts["repeating"] += most > is_wrong.sum() / 2
        gold = _options(golds[0]) if not are_maths and isinstance(golds[0], str) else frozenset()
        if len(gold) > 1:
            counts["with_options"] += len(texts)
            counts["partial"] += sum(frozenset() < _options(text) < gold for text in texts[~is_right])
    return dict(counts)


def _of_process_scores(batches: list[NDArray[np.floating]]) -> dict[str, list[int]]:
    """The best is the 99th percentile, so that one stray score does not set the bar."""
    scores = np.concatenate([[], *batches])
    if np.isnan(scores).all():
        return {}
    best = np.nanquantile(scores, 0.99)
    return {
        "with_process": [np.isfinite(values).sum() for values in batches],
        "unsound": [(values < best - _UNSOUND_BELOW * abs(best)).sum() for values in batches],
    }


_by_spelling = lru_cache(4096)(spelling_class)


@lru_cache(4096)
def _options(text: str | None) -> frozenset[str]:
    try:
        return gold_choices(text)
    except InputError:
        return frozenset()
