"""From each rank's record to whole groups on every rank. Both trainers and `VANEReward` come this way."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from .._utils.ranks import from_first_rank, gather, rank, world_size
from ..answers.identity import AnswerReader, answer_ids_and_keys, answers_or_texts
from .correctness import Correctness, is_pass_or_fail
from .groups import Groups
from .record import Rollouts
from .scoring import Scoring
from .signals import NUMBERS, Gathering
from .turns import turn_fields, weighted_turn_rewards

# These signals have their own code, and take these fields from each rank's record.
_SHARED = {"texts": ["texts"], "prompts": ["prompt_keys", "group_rows"], "turns": ["turns", "turn_rewards"]}


def gather_groups(
    rollouts: Rollouts,
    scoring: Scoring,
    *,
    read_answer: AnswerReader,
    groups_to_shape: Callable[[Groups], Tensor],
    embed: Callable[[list[int]], Tensor | Sequence[Sequence[float]]],
    compares_values: bool = False,
    **run_state: Any,
) -> Groups:
    """Fills in the record's `groups`, from its `scores` and the signals that it `needs`. Every rank must call this.

    Args:
        groups_to_shape: Given the rewards and the sources, it says which groups to embed and to compare answers in.
        embed: From the numbers of this rank's rollouts to their vectors. Every rank calls it once, also with none.
        compares_values: Compare maths answers by value also if no method needs answers. A metric is not worth that.
        run_state: The fields of `Groups` that describe the run, such as `step`.
    """
    assert rollouts.scores is not None
    by_function = scoring.by_function(rollouts.scores, rollouts.group_size)
    total = scoring.total(by_function)
    groups = replace(scoring.groups(by_function, total), **run_state)

    rollouts.read_answers(read_answer)
    if "turns" in rollouts.needs:
        rollouts.turn_rewards = _turn_rewards(rollouts, rollouts.scores, scoring.weights)
    _share(rollouts)
    if rollouts.sources is not None:
        groups = replace(groups, sources=rollouts.gathered("sources")[:: rollouts.group_size])
    rollouts.wanted = from_first_rank(groups_to_shape(groups))

    fields = _numbers(rollouts) | _texts_prompts_and_turns(rollouts)
    fields |= _answers(rollouts, rollouts.wanted, by_value=compares_values or "answers" in rollouts.needs)
    if "embeddings" in rollouts.needs:
        fields["embeddings"] = _embeddings(rollouts, embed, rollouts.wanted[:, None] & ~total.isnan())
    rollouts.groups = replace(groups, **fields)
    _log_metrics(rollouts, rollouts.groups, total, scoring.correctness)
    return rollouts.groups


def local_rows(values: Tensor, count: int) -> Tensor:
    """This rank's part of a tensor shaped [groups, group_size]."""
    return values.flatten()[rank() * count : (rank() + 1) * count]


def _share(rollouts: Rollouts) -> None:
    """Sends all that the groups need to the other ranks, in one exchange."""
    names = ["readings", "prompt_hashes", "text_keys", "token_hashes", "sources"]
    names += [signal.field for signal in NUMBERS if signal.name in rollouts.needs]
    for signal, shared in _SHARED.items():
        if signal in rollouts.needs:
            names += shared
    rollouts.share(*names)
    if (_grouped(rollouts, "prompt_hashes").diff() != 0).any():
        warnings.warn(
            "The rollouts of one group have different prompts, and are compared with each other. Unless that is meant, "
            "check for a random transform of the data, an environment whose reset is random, a custom sampler, or "
            "ranks that hold different data.",
            stacklevel=1,
        )


def _grouped(rollouts: Rollouts, name: str) -> Tensor:
    return torch.tensor(rollouts.gathered(name)).view(-1, rollouts.group_size)


def _by_group(values: Sequence[object], size: int) -> list[Sequence[Any]]:
    return [values[start : start + size] for start in range(0, len(values), size)]


def _numbers(rollouts: Rollouts) -> dict[str, Any]:
    fields = {}
    for signal in NUMBERS:
        if signal.name not in rollouts.needs:
            continue
        values = _grouped(rollouts, signal.field)
        if signal.gathering is Gathering.MEASUREMENT:
            values = _tie_copies(values, _grouped(rollouts, "token_hashes"))
        fields[signal.field] = values
    return fields


def _tie_copies(values: Tensor, token_hashes: Tensor) -> Tensor:
    """Identical rollouts must tie, but padding and batching give them values that differ in the last bits."""
    same = token_hashes[:, :, None] == token_hashes[:, None, :]
    return ((same * values.double()[:, None, :]).sum(-1) / same.sum(-1)).float()


def _texts_prompts_and_turns(rollouts: Rollouts) -> dict[str, Any]:
    size = rollouts.group_size
    fields: dict[str, Any] = {}
    if "texts" in rollouts.needs:
        fields["texts"] = _by_group(rollouts.gathered("texts"), size)
    if "prompts" in rollouts.needs:
        fields["prompt_keys"] = rollouts.gathered("prompt_keys")[::size]
        fields["rows"] = rollouts.gathered("group_rows")[::size]
    if "turns" in rollouts.needs:
        fields |= turn_fields(rollouts.gathered("turns"), rollouts.gathered("turn_rewards"), size)
    return fields


def _turn_rewards(rollouts: Rollouts, scores: Tensor, weights: Mapping[str, float]) -> list[list[float]]:
    own_scores = scores[rollouts.places.start : rollouts.places.stop].tolist()
    rewards = []
    for count, totals, lists in zip(rollouts.turn_counts, own_scores, rollouts.turn_scores, strict=True):
        by_name = dict(zip(weights, totals, strict=True))
        rewards.append(weighted_turn_rewards(count, by_name, lists, weights))
    return rewards


def _answers(rollouts: Rollouts, wanted: Tensor, by_value: bool) -> dict[str, Any]:
    """One rank decides each group, because a comparison can time out on one rank and not on another."""
    size = rollouts.group_size
    answers = _by_group([reading.answer for reading in rollouts.gathered("readings")], size)
    text_keys = _by_group(rollouts.gathered("text_keys"), size)
    decided = []
    for group in wanted.nonzero()[rank() :: world_size(), 0].tolist():
        compared = answers_or_texts(answers[group], text_keys[group])
        decided.append((group, *answer_ids_and_keys(compared, by_value)))
    ids = torch.zeros(len(answers), size, dtype=torch.long)
    keys = torch.zeros_like(ids)
    for group, group_ids, group_keys in gather(decided):
        ids[group] = torch.tensor(group_ids)
        keys[group] = torch.tensor(group_keys)
    return {
        "answer_ids": ids,
        "answer_keys": keys if "answers" in rollouts.needs else None,
        "readable": torch.tensor([[answer is not None for answer in group] for group in answers]),
    }


def _embeddings(
    rollouts: Rollouts, embed: Callable[[list[int]], Tensor | Sequence[Sequence[float]]], is_wanted: Tensor
) -> Tensor:
    """[groups, group_size, dim], with zeros for the rollouts that are not wanted."""
    rows = local_rows(is_wanted, len(rollouts.texts)).nonzero()[:, 0].tolist()
    vectors = torch.as_tensor(embed(rows)).detach().float().cpu()
    own_places = [rollouts.places[row] for row in rows]
    parts = gather([(own_places, vectors)] if rows else [])
    embeddings = torch.zeros(is_wanted.numel(), parts[0][1].size(1) if parts else 1)
    for places, part in parts:
        embeddings[places] = part
    return embeddings.view(*is_wanted.shape, -1)


def _log_metrics(rollouts: Rollouts, groups: Groups, total: Tensor, rule: Correctness | None) -> None:
    """`total` is the weighted sum of the rewards, as TRL logs it."""
    groups.log("shaping/unreadable_answers", ~groups.require("readable"))
    has_gold_option = [reading.has_gold_option for reading in rollouts.gathered("readings")]
    groups.log("shaping/coverage", torch.tensor([flag for flag in has_gold_option if flag is not None]))
    sources = groups.sources or ()
    correct = groups.correct
    if rule and rule.is_assumed:
        scores = groups.rewards_by_function[rule.rewards[0]]
        # The share over a threshold is no accuracy if the reward is graded.
        if not is_pass_or_fail(scores[~scores.isnan()].unique().tolist(), rule.threshold):
            correct = None
    for source in dict.fromkeys(sources):
        is_its = torch.tensor([source == other for other in sources])
        for name, values in {"reward": total, "accuracy": correct, "length": groups.lengths}.items():
            if values is not None:
                groups.log(f"sources/{source}/{name}", values[is_its])
