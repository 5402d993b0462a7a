"""Exact match and example-level F1 of option sets."""

from collections.abc import Set
from statistics import fmean
from typing import Any

import datasets
import evaluate

_INPUTS = """
Args:
    predictions: For each question, the list of options chosen. An unreadable answer is the empty list.
    references: For each question, the list of gold options.
    per_question: Give each question's values in place of their means.
Returns:
    exact_match: The share of questions whose two sets are equal.
    f1: The mean of 2 |P ∩ G| / (|P| + |G|).
"""


def set_f1(chosen: Set[str], gold: Set[str]) -> float:
    return 2 * len(chosen & gold) / (len(chosen) + len(gold))


class SetMatch(evaluate.Metric):
    def _info(self) -> evaluate.MetricInfo:
        options = datasets.List(datasets.Value("string"))
        return evaluate.MetricInfo(
            description=__doc__,
            citation="",
            inputs_description=_INPUTS,
            features=datasets.Features(predictions=options, references=options),
        )

    def _compute(
        self, predictions: list[list[str]], references: list[list[str]], per_question: bool = False
    ) -> dict[str, Any]:
        pairs = [(set(chosen), set(gold)) for chosen, gold in zip(predictions, references, strict=True)]
        if not all(gold for _, gold in pairs):
            raise ValueError("Every reference must hold at least one option.")
        values = {
            "exact_match": [float(chosen == gold) for chosen, gold in pairs],
            "f1": [set_f1(chosen, gold) for chosen, gold in pairs],
        }
        return values if per_question else {name: fmean(column) for name, column in values.items()}
