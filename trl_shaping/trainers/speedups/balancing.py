"""Which rollouts go into which micro-batch on which rank, by the tokens that they cost when packed.

A partition is the rows of one micro-batch on one rank.
"""

import math
from collections import defaultdict
from itertools import islice
from typing import NamedTuple

import numpy as np

# The busiest rank may have this times the mean load. More swaps than needed may repeat prompts.
_EVEN_ENOUGH = 1.05


class Costs(NamedTuple):
    """For each rollout: a number for its prompt, and the tokens of that prompt and of itself, or 0 if it is skipped."""

    prompts: np.ndarray
    prompt_tokens: np.ndarray
    tokens: np.ndarray

    def of(self, rows: list[int]) -> int:
        prompts = {self.prompts[row]: self.prompt_tokens[row] for row in rows if self.tokens[row]}
        return int(sum(prompts.values()) + self.tokens[rows].sum())


def balanced(costs: Costs, ranks: int, size: int) -> np.ndarray:
    """Row numbers shaped [micro-batches, ranks, size], with the live rows in as few micro-batches as possible.

    TRL's ranks wait for each other in every micro-batch, so each is balanced on its own. The heaviest comes last.
    """
    live = np.flatnonzero(costs.tokens)
    skipped = iter(np.flatnonzero(costs.tokens == 0).tolist())
    partitions = _filled(costs, live, math.ceil(len(live) / (ranks * size)) * ranks, size)
    partitions += [[] for _ in range(len(costs.tokens) // size - len(partitions))]
    partitions = [[*rows, *islice(skipped, size - len(rows))] for rows in partitions]
    partitions = sorted(partitions, key=costs.of)[::-1]
    totals = np.zeros(ranks)
    steps = []
    for start in range(0, len(partitions), ranks):
        step = sorted(_evened(costs, partitions[start : start + ranks]), key=costs.of)[::-1]
        # The largest load goes to the least busy rank.
        steps.append([step[place] for place in totals.argsort(stable=True).argsort()])
        totals += list(map(costs.of, steps[-1]))
    return np.array(steps[::-1])


def _filled(costs: Costs, live: np.ndarray, count: int, size: int) -> list[list[int]]:
    """A prompt's rollouts stay together as far as `size` allows, and go to the lightest partition that has room."""
    by_prompt = defaultdict(list)
    for row in sorted(live.tolist(), key=costs.tokens.__getitem__):
        by_prompt[costs.prompts[row]].append(row)
    parts = []
    for rows in by_prompt.values():
        stride = math.ceil(len(rows) / size)
        # Each part gets long and short rollouts.
        mixed = [row for start in range(stride) for row in rows[start::stride]]
        parts += [mixed[start : start + size] for start in range(0, len(rows), size)]

    partitions: list[list[int]] = [[] for _ in range(count)]
    loads = np.zeros(count)
    free_rows = np.full(count, size)
    for part in sorted(parts, key=lambda part: (-len(part), -costs.of(part))):
        while part:
            fitting = min(len(part), free_rows.max())
            partition = np.where(free_rows >= fitting, loads, np.inf).argmin()
            partitions[partition] += part[:fitting]
            loads[partition] += costs.of(part[:fitting])
            free_rows[partition] -= fitting
            part = part[fitting:]
    return partitions


def _evened(costs: Costs, partitions: list[list[int]]) -> list[list[int]]:
    """Swaps rows between the heaviest partition and a lighter one, for as long as that helps."""
    loads = np.array(list(map(costs.of, partitions)))
    while loads.max() > _EVEN_ENOUGH * loads.mean():
        heavy = loads.argmax()
        for light in loads.argsort(stable=True)[:-1]:
            giving = loads[heavy] + _changes(costs, partitions[heavy], partitions[light])
            taking = loads[light] + _changes(costs, partitions[light], partitions[heavy]).T
            worst = np.maximum(giving, taking)
            if light != heavy and worst.min() < loads[heavy]:
                i, j = np.unravel_index(worst.argmin(), worst.shape)
                partitions[heavy][i], partitions[light][j] = partitions[light][j], partitions[heavy][i]
                loads[heavy] = giving[i, j]
                loads[light] = taking[i, j]
                break
        else:
            break
    return partitions


def _changes(costs: Costs, partition: list[int], other: list[int]) -> np.ndarray:
    """[i, j]: the change in the partition's cost if it gives its row i for the other's row j."""
    is_live = costs.tokens > 0
    prompts = np.where(is_live, costs.prompts, -1)
    prompt_tokens = costs.prompt_tokens * is_live
    is_last = (prompts[partition, None] == prompts[partition]).sum(1) == 1
    is_shared = prompts[partition, None] == prompts[other]
    # An arriving row's prompt is new if no row that stays has it.
    is_new = is_shared.sum(0) == is_shared
    leaving = costs.tokens[partition] + prompt_tokens[partition] * is_last
    changes: np.ndarray = costs.tokens[other] + prompt_tokens[other] * is_new - leaving[:, None]
    return changes
