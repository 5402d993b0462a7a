"""The equations for one group in plain Python, sharing no code with the trainers. None is an unscored rollout."""

import math
import statistics
from collections.abc import Sequence
from typing import Any

import torch
from transformers import PreTrainedModel

Rewards = Sequence[float | None]

EPS = 1e-4


def _scored(rewards: Rewards, *columns: Sequence[Any]) -> Any:
    rows = [i for i, reward in enumerate(rewards) if reward is not None]
    return rows, *([column[i] for i in rows] for column in (rewards, *columns))


def _spread(rows: list[int], values: list[float], size: int, fill: float | None) -> list[Any]:
    by_row = dict(zip(rows, values, strict=True))
    return [by_row.get(i, fill) for i in range(size)]


def _all_equal(values: list[float]) -> bool:
    return not values or max(values) - min(values) < 1e-9


def grpo(rewards: Rewards) -> list[float]:
    rows, r = _scored(rewards)
    if _all_equal(r):
        return [0.0] * len(rewards)
    return _spread(rows, [(x - statistics.fmean(r)) / (statistics.stdev(r) + EPS) for x in r], len(rewards), 0.0)


def ears(rewards: Rewards, uncertainty: Sequence[float], alpha: float) -> list[float]:
    rows, r, u = _scored(rewards, uncertainty)
    if _all_equal(r):
        return [0.0] * len(rewards)
    ordered = sorted(u, reverse=True)
    ranks = [statistics.fmean(i for i, other in enumerate(ordered) if other == value) for value in u]
    weights = [math.exp(-alpha * rank) for rank in ranks]
    mean = statistics.fmean(r, weights)
    std = math.sqrt(statistics.fmean([(x - mean) ** 2 for x in r], weights))
    return _spread(rows, [(x - mean) / (std + EPS) for x in r], len(rewards), 0.0)


def vane(
    rewards: Rewards,
    answers: Sequence[Any],
    embeddings: Sequence[Sequence[float]],
    outcome: str = "sss",
    balance: float = 0.5,
    intensity: float = 2.0,
    errors: str = "penalize",
) -> Rewards:
    rows, r, answers, vectors = _scored(rewards, answers, embeddings)
    if not rows:
        return rewards
    mean = statistics.fmean(r)
    centroid = [statistics.fmean(column) for column in zip(*vectors, strict=True)]
    distances = [
        1 - sum(a * b for a, b in zip(vector, centroid, strict=True)) / (math.hypot(*vector) * math.hypot(*centroid))
        for vector in vectors
    ]
    shaped = []
    for x, answer, distance in zip(r, answers, distances, strict=True):
        rarity = (
            1 - answers.count(answer) / len(r) if outcome == "sss" else abs(x - mean) / (statistics.pstdev(r) + EPS)
        )
        semantic = (distance - statistics.fmean(distances)) / (statistics.pstdev(distances) + EPS)
        sign = 0 if abs(x - mean) < 1e-9 else math.copysign(1, x - mean)
        sign = {"penalize": sign, "ignore": max(sign, 0), "reward": 1}[errors]
        shaped.append(x + intensity * sign * (balance * rarity + (1 - balance) * semantic))
    return _spread(rows, shaped, len(rewards), None)


@torch.no_grad()
def plain_pass(
    policy: PreTrainedModel, prompt: list[int], completion: list[int], temperature: float, top_k: int = 20
) -> dict[str, Any]:
    """One unpadded row through the whole model."""
    output = policy(input_ids=torch.tensor([prompt + completion]), output_hidden_states=True, use_cache=False)
    positions = slice(len(prompt) - 1, -1)
    likeliest = (output.logits[0, positions].double() / temperature).softmax(-1).sort(descending=True).values[:, :top_k]
    likeliest = likeliest / likeliest.sum(-1, keepdim=True)
    entropies = -(likeliest * likeliest.log()).sum(-1)
    return {
        "entropies": entropies.tolist(),
        "uncertainty": entropies.mean().item(),
        "hidden": output.hidden_states[-1][0, positions].mean(0).tolist(),
    }
