"""The equations for one group in plain Python, sharing no code with the trainers. None is an unscored rollout."""

import math
import statistics
from collections.abc import Sequence
from typing import Any

import torch
from transformers import PreTrainedModel

Rewards = Sequence[float | None]

EPS = 1e-4


def _scored_rows(rewards: Rewards) -> list[int]:
    return [row for row, reward in enumerate(rewards) if reward is not None]


def _scores(rewards: Rewards) -> list[float]:
    return [reward for reward in rewards if reward is not None]


def _standardized(rewards: Rewards, mean: float, std: float) -> list[float]:
    return [0.0 if reward is None else (reward - mean) / (std + EPS) for reward in rewards]


def _all_equal(values: list[float]) -> bool:
    return not values or max(values) - min(values) < 1e-9


def _distances_from_centroid(vectors: Sequence[Sequence[float]]) -> list[float]:
    """Each vector's cosine distance from the mean of all of them."""
    centroid = [statistics.fmean(column) for column in zip(*vectors, strict=True)]
    distances = []
    for vector in vectors:
        dot = sum(a * b for a, b in zip(vector, centroid, strict=True))
        distances.append(1 - dot / (math.hypot(*vector) * math.hypot(*centroid)))
    return distances


def grpo(rewards: Rewards) -> list[float]:
    scores = _scores(rewards)
    if _all_equal(scores):
        return [0.0] * len(rewards)
    return _standardized(rewards, statistics.fmean(scores), statistics.stdev(scores))


def ears(rewards: Rewards, uncertainty: Sequence[float], alpha: float) -> list[float]:
    scores = _scores(rewards)
    if _all_equal(scores):
        return [0.0] * len(rewards)
    uncertainties = [uncertainty[row] for row in _scored_rows(rewards)]
    ordered = sorted(uncertainties, reverse=True)
    weights = []
    for value in uncertainties:
        # The most uncertain rollout has rank 0, and rollouts that tie share their mean rank.
        rank = statistics.fmean(place for place, other in enumerate(ordered) if other == value)
        weights.append(math.exp(-alpha * rank))
    mean = statistics.fmean(scores, weights)
    variance = statistics.fmean([(score - mean) ** 2 for score in scores], weights)
    return _standardized(rewards, mean, math.sqrt(variance))


def vane(
    rewards: Rewards,
    answers: Sequence[object],
    embeddings: Sequence[Sequence[float]],
    outcome: str = "sss",
    balance: float = 0.5,
    intensity: float = 2.0,
    errors: str = "penalize",
) -> Rewards:
    rows = _scored_rows(rewards)
    if not rows:
        return rewards
    scores = _scores(rewards)
    mean = statistics.fmean(scores)
    scored_answers = [answers[row] for row in rows]
    distances = _distances_from_centroid([embeddings[row] for row in rows])
    shaped = list(rewards)
    for row, score, distance in zip(rows, scores, distances, strict=True):
        if outcome == "sss":
            rarity = 1 - scored_answers.count(answers[row]) / len(rows)
        else:
            rarity = abs(score - mean) / (statistics.pstdev(scores) + EPS)
        semantic = (distance - statistics.fmean(distances)) / (statistics.pstdev(distances) + EPS)
        novelty = balance * rarity + (1 - balance) * semantic
        # Novelty is paid to a rollout above the mean, and `errors` says what happens to the others.
        side = 0 if abs(score - mean) < 1e-9 else math.copysign(1, score - mean)
        sign = {"penalize": side, "ignore": max(side, 0), "reward": 1}[errors]
        shaped[row] = score + intensity * sign * novelty
    return shaped


@torch.no_grad()
def plain_pass(
    policy: PreTrainedModel, prompt: list[int], completion: list[int], temperature: float, top_k: int = 20
) -> dict[str, Any]:
    """One unpadded row through the whole model."""
    output = policy(input_ids=torch.tensor([prompt + completion]), output_hidden_states=True, use_cache=False)
    # The logits at a position predict the next token, so the completion's start one place early.
    positions = slice(len(prompt) - 1, -1)
    probabilities = (output.logits[0, positions].double() / temperature).softmax(-1)
    likeliest = probabilities.sort(descending=True).values[:, :top_k]
    likeliest = likeliest / likeliest.sum(-1, keepdim=True)
    entropies = -(likeliest * likeliest.log()).sum(-1)
    return {
        "entropies": entropies.tolist(),
        "uncertainty": entropies.mean().item(),
        "hidden": output.hidden_states[-1][0, positions].mean(0).tolist(),
    }
