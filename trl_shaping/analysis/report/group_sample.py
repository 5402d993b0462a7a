"""The groups that the page holds. If not all fit, every run keeps the same prompts, each at several steps."""

import heapq
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import torch
from numpy.typing import NDArray
from scipy.stats import rankdata

from ...functional import ears_weights, has_signal, inverted_groups
from ...methods import ShapingMethod
from ...methods.engine.metrics import SIGN_FLIPS, changes_from_plain
from ...methods.registry import BY_NAME
from ...rollouts.log import EXPLANATION_PREFIX, REWARD_PREFIX, LogHeader, StoredBatch
from ...rollouts.run import Run

_LONGEST_TEXT = 6000
# Each prompt is shown at this many steps before any prompt gets more.
_STEPS_A_PROMPT = 4
_FIRST = ("reward", "uncertainty", "uncertainty_rank", "weight")
_ADVANTAGES = ("advantage", "plain_advantage")
Group = dict[str, Any]


def sampled_groups(runs: Mapping[str, Run], budget: int, as_json: Callable[[Any], str]) -> list[dict[str, Any]]:
    """For each run, the groups whose JSON fits in `budget` bytes."""
    prompts = {name: list(map(_prompt_hashes, run.batches("Listing prompts of"))) for name, run in runs.items()}
    distinct = [np.unique(np.concatenate(batches)) for batches in prompts.values() if batches]
    in_runs = np.unique(np.concatenate([np.empty(0, np.uint64), *distinct]), return_counts=True)
    sampled = []
    for name, run in runs.items():
        groups = _best(run, _ranks(prompts[name], *in_runs), budget, as_json) if run.files else []
        sampled.append({"name": name, "total": sum(map(len, prompts[name])), "groups": groups})
    return sampled


def _prompt_hashes(batch: StoredBatch) -> NDArray[np.uint64]:
    firsts = batch.column("prompt").take(np.arange(batch.group_count) * batch.group_size)
    return np.asarray(pd.util.hash_array(firsts.to_numpy()))


def _ranks(batches: list[np.ndarray], known: np.ndarray, runs_with: np.ndarray) -> list[np.ndarray]:
    """The order in which groups are admitted to the page.

    Prompts that more runs have come first, and ties are broken at random.
    """
    prompts = np.concatenate(batches)
    sizes = list(map(len, batches))
    # Runs with one seed meet a prompt in the same batch, and so choose the same steps of it.
    chance = pd.util.hash_array(prompts + np.repeat(np.arange(len(sizes), dtype=np.uint64), sizes))
    order = np.lexsort((chance, prompts))
    turn = np.empty_like(order)
    turn[order] = (np.arange(len(order)) - prompts[order].searchsorted(prompts[order])) // _STEPS_A_PROMPT
    queue = np.lexsort((chance, prompts, -runs_with[known.searchsorted(prompts)], turn))
    return np.split(queue.argsort(), np.cumsum(sizes)[:-1])


def _best(run: Run, ranks: list[np.ndarray], budget: int, as_json: Callable[[Any], str]) -> list[Group]:
    """The best-ranked groups that fit in the budget. A batch is opened only if one of its groups can still get in."""
    # This is a heap with the worst rank on top.
    kept: list[tuple[int, int, Group]] = []
    cutoff = math.inf
    numbers = sorted(range(len(ranks)), key=lambda number: ranks[number].min())
    for number, batch in zip(numbers, run.batches("Sampling", numbers), strict=True):
        if ranks[number].min() > cutoff:
            break
        values = _numbers(batch)
        hashes = _prompt_hashes(batch)
        for place in ranks[number].argsort().tolist():
            rank = int(ranks[number][place])
            if rank > cutoff:
                break
            group = _group(batch, place, values) | {"promptId": f"{hashes[place]:x}"}
            size = len(as_json(group).encode()) + 1
            heapq.heappush(kept, (-rank, size, group))
            budget -= size
            while budget < 0:
                worst, size, _ = heapq.heappop(kept)
                budget += size
                cutoff = -worst
    return sorted((group for _, _, group in kept), key=lambda group: (group["step"], group["group"]))


def _numbers(batch: StoredBatch) -> dict[str, np.ndarray]:
    """The columns of the page's table, in order. The advantages lead, so that a wide table cannot hide them."""
    floats = [column.name for column in batch.schema if pa.types.is_floating(column.type) and column.name != "correct"]
    values = {name: batch.grouped(name) for name in floats}
    # Another trainer's log has only the advantages that it logged, if any.
    if "advantage" not in values:
        values["advantage"] = values.pop("logged_advantage", batch.unknown())
    alpha = batch.header.metrics.get("ears/alpha")
    if alpha is not None:
        values = _ears_columns(batch, alpha) | values
    rewards = [name for name in values if name.startswith(REWARD_PREFIX)]
    names = [*_ADVANTAGES, *rewards, *_FIRST, *(name for name in values if name != "shaped_reward"), "shaped_reward"]
    return {"correct": batch.judged()[1]} | {name: values[name] for name in names if name in values}


def _ears_columns(batch: StoredBatch, alpha: float) -> dict[str, np.ndarray]:
    """The log has what EARS's weights are made from. At α = 0 they are equal, and no uncertainty is taken."""
    rewards = np.where(batch.grouped("trained"), batch.grouped("shaped_reward"), np.nan)
    uncertainty = np.where(np.isnan(rewards), np.nan, batch.grouped("uncertainty"))
    weighed = ~np.isnan(uncertainty if alpha else rewards) & has_signal(torch.tensor(rewards)).numpy()[:, None]
    for method in batch.header.methods or ():
        if method["name"] == "ears" and "sources" in method:
            weighed &= np.isin(batch.grouped("source"), method["sources"])
    weights = ears_weights(torch.tensor(uncertainty).nan_to_num(), alpha, scored=torch.tensor(weighed)).numpy()
    ranks = rankdata(-uncertainty, axis=1, nan_policy="omit")
    return {"uncertainty_rank": np.where(weighed, ranks, np.nan), "weight": np.where(weighed, weights, np.nan)}


def _group(batch: StoredBatch, place: int, values: Mapping[str, np.ndarray]) -> Group:
    shown = {name: column[place] for name, column in values.items() if np.isfinite(column[place]).any()}
    trained = batch.of_group("trained", place)
    names = ("reward", "advantage", "plain_advantage" if "plain_advantage" in values else "advantage")
    reward, advantage, plain = (torch.tensor(values[name][place])[None] for name in names)
    flipped = []
    for rollout, by_turn in enumerate(batch.of_group("turn_advantages", place)):
        trained_with = torch.tensor(by_turn) if by_turn else advantage[0, rollout]
        if (changes_from_plain(plain[0, rollout], trained_with)[SIGN_FLIPS] == 1).any():
            flipped.append(rollout)
    in_loss = torch.tensor([[is_trained is not False for is_trained in trained]])
    return {
        **{name: batch.of_group(name, place)[0] for name in ("step", "group")},
        **{name: _shortened(batch.of_group(name, place)[0]) for name in ("prompt", "gold", "source")},
        **{name: list(map(_shortened, batch.of_group(name, place))) for name in ("completion", "answer")},
        "numbers": [[name, list(map(_number, column))] for name, column in shown.items()],
        "alpha": batch.header.metrics.get("ears/alpha"),
        "isScaled": batch.header.scale_rewards != "none",
        "explanations": _explanations(batch, place),
        "tokenMethod": _token_method(batch.header),
        **_episodes(batch, place),
        "mixed": bool(has_signal(reward)),
        "inverted": bool(inverted_groups(reward.where(in_loss, torch.nan), advantage.nan_to_num())),
        # The page filters by truth, and in JavaScript an empty list is true.
        "flipped": flipped or None,
        "untrained": (~in_loss[0]).nonzero().flatten().tolist(),
        "misordered": _wrong_above_right(
            np.where(in_loss[0], values["correct"][place], np.nan), advantage[0].nan_to_num().numpy()
        ),
    }


def _explanations(batch: StoredBatch, place: int) -> list[tuple[str, str | None]]:
    """Each judge's name, and what it said of the group."""
    texts = {name: batch.of_group(name, place)[0] for name in batch.names if name.startswith(EXPLANATION_PREFIX)}
    return [(name.removeprefix(EXPLANATION_PREFIX), _shortened(text)) for name, text in texts.items() if text]


def _token_method(header: LogHeader) -> str | bool | None:
    """The per-token method's name, or true for a log of version 1 that may have had one."""
    if header.format_version > 1:
        return header.token_method
    kinds = [BY_NAME.get(method["name"]) for method in header.methods or ()]
    return any(kind is None or kind.token_advantages is not ShapingMethod.token_advantages for kind in kinds)


def _episodes(batch: StoredBatch, place: int) -> dict[str, Any]:
    """For each rollout, its turns as [observation, text, reward, advantage]. The page shows the prompt apart."""
    names = ("transcript", "turn_rewards", "turn_advantages", "last_observation")
    columns = [batch.of_group(name, place) for name in names]
    if None in columns[0]:
        return {}
    episodes = []
    for turns, rewards, advantages, ending in zip(*columns, strict=True):
        longest = max(_LONGEST_TEXT // len(turns), 400)
        texts = [[_shortened(turn[key], longest) for key in ("observation", "text")] for turn in turns]
        texts[0][0] = None
        numbers = zip(map(_number, rewards), map(_number, advantages), strict=True)
        episodes.append([[*pair, *values] for pair, values in zip(texts, numbers, strict=True)])
        if ending:
            episodes[-1].append([_shortened(ending, longest), None, None, None])
    return {"episodes": episodes}


def _wrong_above_right(correct: np.ndarray, advantages: np.ndarray) -> list[int] | None:
    """The wrong rollout with the highest advantage and the right one with the lowest, if the first is ahead."""
    wrong = np.where(correct == 0, advantages, -np.inf)
    right = np.where(correct == 1, advantages, np.inf)
    return [int(wrong.argmax()), int(right.argmin())] if wrong.max() > right.min() + 1e-6 else None


def _shortened(text: str | None, longest: int = _LONGEST_TEXT) -> str | None:
    half = longest // 2
    excess = len(text or "") - longest
    return f"{text[:half]}\n[{excess:,} characters are left out]\n{text[-half:]}" if text and excess > 0 else text


def _number(value: float) -> float | None:
    return float(f"{value:.6g}") if math.isfinite(value) else None
