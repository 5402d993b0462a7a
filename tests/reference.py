"""The equations for one group in plain Python, sharing no code with the library. None is an unscored rollout."""

import math
import statistics

EPS = 1e-4


def _scored(rewards, *columns):
    rows = [i for i, reward in enumerate(rewards) if reward is not None]
    return rows, *([column[i] for i in rows] for column in (rewards, *columns))


def _spread(rows, values, size, fill):
    by_row = dict(zip(rows, values, strict=True))
    return [by_row.get(i, fill) for i in range(size)]


def _all_equal(values):
    return not values or max(values) - min(values) < 1e-9


def grpo(rewards):
    rows, r = _scored(rewards)
    if _all_equal(r):
        return [0.0] * len(rewards)
    return _spread(rows, [(x - statistics.fmean(r)) / (statistics.stdev(r) + EPS) for x in r], len(rewards), 0.0)


def ears(rewards, uncertainty, alpha):
    rows, r, u = _scored(rewards, uncertainty)
    if _all_equal(r):
        return [0.0] * len(rewards)
    ordered = sorted(u, reverse=True)
    ranks = [statistics.fmean(i for i, other in enumerate(ordered) if other == own) for own in u]
    weights = [math.exp(-alpha * rank) for rank in ranks]
    mean = statistics.fmean(r, weights)
    std = math.sqrt(statistics.fmean([(x - mean) ** 2 for x in r], weights))
    return _spread(rows, [(x - mean) / (std + EPS) for x in r], len(rewards), 0.0)


def vane(rewards, answers, embeddings, outcome="sss", balance=0.5, intensity=2.0, errors="penalize"):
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
