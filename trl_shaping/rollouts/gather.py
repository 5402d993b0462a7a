"""From each rank's rollouts to whole groups on every rank. The trainers and `VANEReward` share this."""

import hashlib
import json
import warnings
import zlib
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._utils.ranks import gather, rank, world_size
from ..answers.identity import AnswerReader, Reading, answer_ids_and_keys, answers_or_texts, text_key
from .groups import Groups, Turn

_PROMPT_ENCODER = json.JSONEncoder(default=lambda image: None)
_PROMPT_COLUMNS = ("prompt", "image", "images")


@dataclass(frozen=True, kw_only=True)
class LocalRollouts:
    """This rank's rollouts, one entry each.

    Attributes:
        embed: Row numbers to their vectors. Every rank calls it once, also with no rows.
        rows: The data set's rows.
        fingerprints: Equal for rollouts that have the same tokens.
        turn_scores: By a reward function's name, the list that it gave for the rollout's turns, if it did.
    """

    prompts: Sequence[Any]
    texts: Sequence[str]
    golds: Sequence[Any]
    embed: Callable[[list[int]], Any]
    rows: Sequence[Mapping[str, Any]] = ()
    lengths: Sequence[int] | None = None
    loss_lengths: Sequence[int] | None = None
    uncertainty: Sequence[float] | None = None
    logprobs: Sequence[float] | None = None
    fingerprints: Sequence[int] | None = None
    sources: Sequence[str] | None = None
    turns: Sequence[Sequence[Turn]] = ()
    turn_scores: Sequence[Mapping[str, Sequence[float]]] = ()


class _Row(NamedTuple):
    answer: Hashable
    has_gold_option: bool | None
    prompt_hash: int
    text_key: int
    lengths: int | None
    loss_lengths: int | None
    uncertainty: float | None
    logprobs: float | None
    fingerprints: int | None


def local_rows(values: Tensor, count: int) -> Tensor:
    """This rank's part of a tensor shaped [groups, group_size]."""
    return values.flatten()[rank() * count : (rank() + 1) * count]


def gather_groups(
    rewards: Tensor,
    local: LocalRollouts,
    *,
    needs: Collection[str],
    wanted: Tensor,
    read_answer: AnswerReader,
    by_value: bool = False,
    **fields: Any,
) -> Groups:
    """Add the signals to `rewards`, which are already whole. Every rank must call this.

    Args:
        rewards: [groups, group_size], on the CPU.
        wanted: [groups]. Only these groups are embedded and have their answers compared.
        by_value: Compare maths answers by value also if `needs` has no "answers". A metric alone is not worth that.
        fields: The other fields of `Groups`.
    """
    count = len(local.texts)
    prompt_hashes = [zlib.crc32(_PROMPT_ENCODER.encode(prompt).encode()) for prompt in local.prompts]
    keys = list(zip(local.texts, map(repr, local.golds), prompt_hashes, strict=True))  # a gold may be a list
    distinct = {key: i for i, key in enumerate(keys)}
    readings = {key: read_answer(key[0], local.golds[i], local.prompts[i]) for key, i in distinct.items()}
    rows = gather([_row(local, i, readings[key], prompt_hashes[i]) for i, key in enumerate(keys)])
    if len(rows) != rewards.numel() or len(rows) != count * world_size():
        raise RuntimeError(
            f"{world_size()} rank(s) hold {len(rows)} rollouts, {count} of them here, but there are "
            f"{rewards.numel()} rewards. Every rank must hold an equal share of the batch."
        )

    def table(field: str) -> Tensor:
        return torch.tensor([getattr(row, field) for row in rows]).view(rewards.shape)

    if (table("prompt_hash").diff() != 0).any():
        warnings.warn(
            "The rollouts of one group have different prompts, and are compared with each other. Unless that is meant, "
            "check for a random transform of the data, a custom sampler, or ranks that hold different data.",
            stacklevel=1,
        )
    to_embed = local_rows(wanted[:, None] & ~rewards.isnan(), count).nonzero()[:, 0].tolist()
    ids, answer_keys = _gather_answers(rows, rewards.shape, wanted, by_value or "answers" in needs)
    for name in ("uncertainty", "logprobs"):
        fields[name] = _tie_copies(table(name), table("fingerprints")) if name in needs else None
    for name in ("lengths", "loss_lengths"):
        fields[name] = table(name) if "lengths" in needs else None
    size = rewards.size(1)
    texts = gather(list(local.texts)) if "texts" in needs else None
    data_rows = gather(list(local.rows[-rank() * count % size :: size])) if "prompts" in needs else None
    groups = Groups(
        rewards=rewards,
        answer_ids=ids,
        answer_keys=answer_keys if "answers" in needs else None,
        readable=torch.tensor([row.answer is not None for row in rows]).view(rewards.shape),
        embeddings=_gather_embeddings(local, to_embed, rewards.shape) if "embeddings" in needs else None,
        texts=None if texts is None else [texts[start : start + size] for start in range(0, len(texts), size)],
        prompt_keys=None if data_rows is None else list(map(prompt_key, data_rows)),
        rows=data_rows,
        **fields,
    )
    _log_answers(groups, rows)
    return groups


def prompt_key(row: Mapping[str, Any]) -> str:
    """A hash of a data set row's prompt and images, which is the same in any process."""

    def content(image: Any) -> str:
        data = image.tobytes() if hasattr(image, "tobytes") else repr(image).encode()
        return hashlib.sha256(data).hexdigest()

    text = json.dumps([row.get(name) for name in _PROMPT_COLUMNS], sort_keys=True, default=content)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _row(local: LocalRollouts, i: int, reading: Reading, prompt_hash: int) -> _Row:
    numbers = (local.lengths, local.loss_lengths, local.uncertainty, local.logprobs, local.fingerprints)
    own_numbers = [None if values is None else values[i] for values in numbers]
    return _Row._make([*reading, prompt_hash, text_key(local.texts[i]), *own_numbers])


def _tie_copies(values: Tensor, fingerprints: Tensor) -> Tensor:
    """Identical rollouts must tie, but padding and batching give them values that differ in the last bits."""
    same = fingerprints[:, :, None] == fingerprints[:, None, :]
    return ((same * values.double()[:, None, :]).sum(-1) / same.sum(-1)).float()


def _gather_answers(rows: list[_Row], shape: torch.Size, wanted: Tensor, by_value: bool) -> Tensor:
    """[2, groups, group_size]: ids and keys. One rank decides each group, since a comparison can time out on one."""
    size = shape[1]
    decided = []
    for group in wanted.nonzero()[rank() :: world_size(), 0].tolist():
        members = rows[group * size : (group + 1) * size]
        answers = answers_or_texts([row.answer for row in members], [row.text_key for row in members])
        decided.append((group, answer_ids_and_keys(answers, by_value)))
    ids_and_keys = torch.zeros(2, *shape, dtype=torch.long)
    for group, values in gather(decided):
        ids_and_keys[:, group] = torch.tensor(values)
    return ids_and_keys


def _gather_embeddings(local: LocalRollouts, rows: list[int], shape: torch.Size) -> Tensor:
    vectors = torch.as_tensor(local.embed(rows)).detach().float().cpu()
    offset = rank() * len(local.texts)
    parts = gather([([offset + row for row in rows], vectors)] if rows else [])
    embeddings = torch.zeros(shape.numel(), parts[0][1].size(1) if parts else 1)
    for positions, part in parts:
        embeddings[positions] = part
    return embeddings.view(*shape, -1)


def _log_answers(groups: Groups, rows: list[_Row]) -> None:
    groups.log("shaping/unreadable_answers", torch.tensor([row.answer is None for row in rows]))
    covered = [row.has_gold_option for row in rows if row.has_gold_option is not None]
    groups.log("shaping/coverage", torch.tensor(covered))
