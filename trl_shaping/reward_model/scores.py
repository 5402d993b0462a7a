"""The `scores` column: its checks, the loss on it and the measures against it. NaN marks a missing teacher."""

import math
from collections.abc import Sequence

import torch
from datasets import Dataset
from torch import Tensor

from .._utils.errors import InputError, require_column

Names = Sequence[str]


def find_teachers(data: Dataset, configured: Names | None) -> list[str]:
    _check_columns(data)
    if configured:
        teachers = list(configured)
    elif "teachers" in data.column_names:
        teachers = list(data[0]["teachers"])
    else:
        first = data[0]["scores"]
        teachers = [f"teacher_{head + 1}" for head in range(len(first) if isinstance(first, list) else 1)]
    if not teachers or len(set(teachers)) < len(teachers):
        raise InputError(f"There must be one or more teachers, with different names, but got {teachers}.")
    return teachers


def read_scores(data: Dataset, teachers: Names) -> Tensor:
    """The scores, shaped [rows, heads]. It checks that every row is whole."""
    _check_columns(data)
    scores = []
    for number, row in enumerate(data.with_format(None), start=1):
        problem = _problem(row, teachers)
        if problem:
            raise InputError(f"Row {number} of the reward model's data {problem}.")
        scores.append([math.nan if score is None else score for score in row["scores"]])
    return torch.tensor(scores, dtype=torch.float32)


def squared_error(predictions: Tensor, scores: Tensor) -> Tensor:
    """Each row's sum over the heads that have a score, which is EARS's Eq. 22."""
    return (predictions.float() - scores.nan_to_num()).where(~scores.isnan(), 0).square().sum(-1)


def head_metrics(predictions: Tensor, scores: Tensor, train_means: Tensor, teachers: Names) -> dict[str, float]:
    """Each head's error and correlation, and the error of always predicting its training mean, where defined."""
    metrics = {}
    for head, teacher in enumerate(teachers):
        known = ~scores[:, head].isnan()
        predicted = predictions[known, head].double()
        actual = scores[known, head].double()
        if len(actual):
            metrics[f"mse/{teacher}"] = (predicted - actual).square().mean().item()
            metrics[f"mse_of_mean/{teacher}"] = (train_means[head] - actual).square().mean().item()
        if len(predicted.unique()) > 1 and len(actual.unique()) > 1:
            metrics[f"pearson/{teacher}"] = torch.stack([predicted, actual]).corrcoef()[0, 1].item()
    return metrics


def _check_columns(data: Dataset) -> None:
    if not isinstance(data, Dataset):
        raise InputError(f"ProcessRewardTrainer takes a datasets.Dataset, but got {type(data).__name__}.")
    for column in ("question", "reasoning", "scores"):
        require_column([column], data.column_names, "ProcessRewardTrainer")
    if len(data) == 0:
        raise InputError("The reward model's data has no rows.")


def _problem(row: dict, teachers: Names) -> str | None:
    if not row["question"] or not isinstance(row["question"], str | list) or not isinstance(row["reasoning"], str):
        return "lacks a question or a reasoning text"
    if row.get("teachers", list(teachers)) != list(teachers):
        return f"has the teachers {row['teachers']}, but the heads are {list(teachers)}"
    scores = row["scores"]
    if not isinstance(scores, list) or len(scores) != len(teachers):
        return f"must have a list of {len(teachers)} scores, one for each teacher, but has {scores!r}"
    if not all(score is None or (isinstance(score, int | float) and not math.isinf(score)) for score in scores):
        return f"has a score that is neither a finite number nor None: {scores!r}"
    return None
