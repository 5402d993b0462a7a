"""From the record of an update, and what the methods made of it, to its rows in the rollout log."""

import json
from collections.abc import Sequence
from itertools import accumulate, chain

import pyarrow as pa
import torch
from torch import Tensor

from .._utils.plain import as_plain
from ..answers.identity import MathAnswer, answer_as_text
from .groups import Shaped, Turn, plain_advantages
from .log import EXPLANATION_PREFIX, REWARD_PREFIX, text_array
from .record import Rollouts, Sampled, groups_of
from .scoring import Scoring
from .signals import NUMBERS, Gathering

_SHARED = ("prompt_texts", "texts", "gold_texts", "prompt_keys", "is_cut_off", "last_observations", "notes")


def share_for_log(sampled: Sampled) -> None:
    """Sends what the log holds and the groups did not need. Every rank must call this."""
    for rollouts in sampled.rounds:
        rollouts.share(*_SHARED, *(signal.field for signal in NUMBERS))


def has_maths_answers(sampled: Sampled) -> bool:
    return any(isinstance(reading.answer, MathAnswer) for reading in _of_all_rounds(sampled, "readings"))


def log_table(sampled: Sampled, shaped: Shaped, scoring: Scoring, length_limit: float, reads_turns: bool) -> pa.Table:
    """A row for each sampled rollout. The groups that were trained on come first, in their order.

    Args:
        length_limit: TRL's `max_completion_length`.
        reads_turns: A method reads the turns, so they are stored also if each rollout has only one.
    """
    are_maths = has_maths_answers(sampled)
    rounds = [_before_shaping(rollouts, number, scoring, are_maths) for number, rollouts in enumerate(sampled.rounds)]
    table = pa.concat_tables(rounds)
    columns = dict(zip(table.column_names, table.columns, strict=True))

    plain = torch.cat([plain_advantages(groups_of(rollouts)) for rollouts in sampled.rounds])
    # With batch scaling, a trained group's advantages depend on the batch that it was trained in.
    plain[sampled.trained] = plain_advantages(sampled.groups)
    columns["shaped_reward"] = _floats(sampled.spread(shaped.rewards, torch.nan))
    columns["plain_advantage"] = _floats(plain)
    columns["advantage"] = _floats(sampled.spread(shaped.advantages, 0))
    columns["trained"] = pa.array(sampled.spread(shaped.kept, False).flatten().numpy())
    columns |= _turn_columns(sampled, shaped, reads_turns)
    notes = _of_all_rounds(sampled, "notes")
    for name in dict.fromkeys(chain(*notes)):
        columns[EXPLANATION_PREFIX + name] = text_array(own[name].explanation if name in own else None for own in notes)

    # The length misleads if a rollout ends on the limit's last token, or if tools used up some of the limit.
    is_cut_off = _of_all_rounds(sampled, "is_cut_off")
    if is_cut_off != [length >= length_limit for length in _of_all_rounds(sampled, "lengths")]:
        columns["cut_off"] = pa.array(is_cut_off)
    for name, values in sampled.groups.columns.items():
        if name not in ("step", "group", *columns):
            columns[name] = _floats(sampled.spread(values.float(), torch.nan))

    size = plain.size(1)
    dropped = sorted(set(range(len(plain))) - set(sampled.trained))
    rows: list[int] = []
    for group in (*sampled.trained, *dropped):
        rows += range(group * size, (group + 1) * size)
    return pa.table(columns).take(rows)


def _of_all_rounds(sampled: Sampled, name: str) -> list:
    return [value for rollouts in sampled.rounds for value in rollouts.gathered(name)]


def _before_shaping(rollouts: Rollouts, round_number: int, scoring: Scoring, are_maths: bool) -> pa.Table:
    """What is known of one round's rollouts before any method has run."""
    groups = groups_of(rollouts)
    size = rollouts.group_size
    count = groups.rewards.numel()
    columns = {
        "round": pa.array([round_number] * count),
        "prompt": text_array(rollouts.gathered("prompt_texts")),
        "completion": text_array(rollouts.gathered("texts")),
        "answer": text_array(answer_as_text(reading.answer) for reading in rollouts.gathered("readings")),
        "gold": text_array(rollouts.gathered("gold_texts")),
        **{REWARD_PREFIX + name: _floats(values) for name, values in groups.rewards_by_function.items()},
        "reward": _floats(scoring.total(groups.rewards_by_function)),
        "correct": pa.nulls(count, pa.float32()) if groups.correct is None else _floats(groups.correct),
    }
    for signal in NUMBERS:
        # The groups have a signal only if a method needed it, and then with the values that the method saw.
        gathered = getattr(groups, signal.field)
        values = rollouts.gathered(signal.field) if gathered is None else gathered.flatten().tolist()
        kind = pa.int64() if signal.gathering is Gathering.COUNT else pa.float32()
        columns[signal.column] = pa.array(values, kind, from_pandas=True)
    columns["prompt_key"] = text_array(rollouts.gathered("prompt_keys"))
    if groups.sources is not None:
        columns["source"] = text_array(rollouts.gathered("sources"))

    assert rollouts.wanted is not None
    is_unwanted = (~rollouts.wanted).repeat_interleave(size).numpy()
    # Replay takes stored ids for exact, but maths answers are compared by value only for a method that needs it.
    if "answers" in rollouts.needs or not are_maths:
        columns["answer_id"] = pa.array(groups.require("answer_ids").flatten().numpy(), mask=is_unwanted)
    if groups.answer_keys is not None:
        columns["answer_key"] = pa.array(groups.answer_keys.flatten().numpy(), mask=is_unwanted)
    if groups.embeddings is not None:
        wide = groups.embeddings.double()
        products = (wide @ wide.mT).flatten(0, 1).tolist()
        columns["embedding_products"] = pa.array(products, pa.list_(pa.float64()), mask=is_unwanted)
    if groups.rows is not None:
        rows = rollouts.gathered("group_rows")
        columns["row"] = text_array(None if row is None else json.dumps(as_plain(row, depth=0)) for row in rows)
    return pa.table(columns)


def _turn_columns(sampled: Sampled, shaped: Shaped, reads_turns: bool) -> dict[str, pa.Array]:
    """The columns of the turns. There are none if every rollout is a plain completion and no method reads turns."""
    if "turns" not in sampled.rounds[0].needs:
        return {}
    episodes = _of_all_rounds(sampled, "turns")
    endings = [ending or None for ending in _of_all_rounds(sampled, "last_observations")]
    if not (reads_turns or any(endings) or max(map(len, episodes)) > 1):
        return {}
    advantages = shaped.turn_advantages
    if advantages is None:
        advantages = shaped.advantages[..., None] * sampled.groups.require("turn_mask")
    padded = sampled.spread(advantages, 0).flatten(0, 1).tolist()
    turn_values = pa.list_(pa.float32())
    columns = {
        "transcript": _transcripts(episodes),
        "turn_rewards": pa.array(_of_all_rounds(sampled, "turn_rewards"), turn_values),
        "turn_advantages": pa.array(
            [row[: len(turns)] for row, turns in zip(padded, episodes, strict=True)], turn_values
        ),
    }
    if any(endings):
        columns["last_observation"] = text_array(endings)
    return columns


def _transcripts(episodes: Sequence[Sequence[Turn]]) -> pa.Array:
    """For each rollout, a list of its turns' `observation`, `text` and `length`."""
    observations, texts, lengths = zip(*chain(*episodes), strict=True)
    turns = pa.StructArray.from_arrays([text_array(observations), text_array(texts), pa.array(lengths)], Turn._fields)
    return pa.ListArray.from_arrays([0, *accumulate(map(len, episodes))], turns)


def _floats(values: Tensor) -> pa.Array:
    """A float32 column, with null in place of NaN."""
    return pa.array(values.detach().float().flatten().contiguous().numpy(), from_pandas=True)
