"""Avg@n and the unbiased Pass@k of Chen et al. (2021), from several verdicts a question."""

from collections.abc import Sequence
from math import comb
from statistics import fmean
from typing import Any

import datasets
import evaluate

_INPUTS = """
Args:
    predictions: For each question, whether each of its n samples is correct.
    k: One or more values of k, none above any question's n.
    per_question: Give each question's values in place of their means.
Returns:
    avg: The mean over questions of the share of correct samples, c / n.
    pass@k: The mean of 1 - C(n - c, k) / C(n, k), the chance that k of the samples hold a correct one.
"""


def pass_chances(counts: Sequence[tuple[int, int]], k: int) -> list[float]:
    """Each question's Pass@k, from its numbers of samples and of correct ones."""
    return [1 - comb(n - c, k) / comb(n, k) for n, c in counts]


class PassAtK(evaluate.Metric):
    def _info(self) -> evaluate.MetricInfo:
        return evaluate.MetricInfo(
            description=__doc__,
            citation="",
            inputs_description=_INPUTS,
            features=datasets.Features(predictions=datasets.List(datasets.Value("bool"))),
        )

    def _compute(
        self, predictions: list[list[bool]], k: int | Sequence[int] = 1, per_question: bool = False
    ) -> dict[str, Any]:
        counts = [(len(verdicts), sum(verdicts)) for verdicts in predictions]
        fewest = min(n for n, _ in counts)
        values = {}
        for size in [k] if isinstance(k, int) else k:
            if not 1 <= size <= fewest:
                raise ValueError(f"Pass@{size} needs 1 <= k <= n, but a question has {fewest} sample(s).")
            values[f"pass@{size}"] = pass_chances(counts, size)
        values = {"avg": [c / n for n, c in counts]} | values
        return values if per_question else {name: fmean(column) for name, column in values.items()}
