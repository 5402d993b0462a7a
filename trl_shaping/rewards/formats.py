"""Rewards for the form of a reply: a regular expression, or a JSON schema. No completion can stall either."""

import json
import threading
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any

import jsonschema
import regex

from .._utils.errors import InputError
from .._utils.limited_process import LimitedProcess, WorkerDiedError
from .._utils.ranks import world_size
from ..answers.parts import final_reply
from ..answers.transcript import Text
from .attributes import described
from .inputs import completion_texts

# A string is read as the schema in JSON.
Schema = Mapping[str, Any] | str | bool
_MATCH_SECONDS = 0.25
_VALIDATION_SECONDS = 1.0
_VALIDATION_BYTES = 2**31


def _compiled(pattern: object) -> "regex.Pattern[str]":
    if not isinstance(pattern, str):
        raise InputError(f"pattern must be a text, but got {pattern!r:.100}.")
    try:
        return regex.compile(pattern, regex.DOTALL)
    except regex.error as error:
        raise InputError(f"The pattern {pattern!r:.100} is no regular expression: {error}.") from error


def _schema_text(schema: object) -> str:
    return _checked_schema(schema if isinstance(schema, str) else json.dumps(schema, default=str))


@lru_cache(1024)
def _checked_schema(text: str) -> str:
    try:
        schema = json.loads(text)
        if not isinstance(schema, dict | bool):
            raise ValueError("it is not an object")
        validator = jsonschema.validators.validator_for(schema)
        if not validator(validator.META_SCHEMA).is_valid(schema):
            # A data set gives each row's mapping the keys of all rows, with None for those that it lacks.
            schema = json.loads(text, object_hook=_without_nones)
            validator.check_schema(schema)
    except (ValueError, jsonschema.SchemaError) as error:
        raise InputError(f"{text:.100} is no JSON schema: {getattr(error, 'message', error)}.") from error
    return json.dumps(schema)


def _without_nones(mapping: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in mapping.items() if value is not None}


@described(checked_arguments={"pattern": _compiled})
def regex_reward(
    prompts: Sequence[Text] | None = None,
    completions: Sequence[Text] = (),
    *,
    pattern: str | Sequence[str | None],
    log_metric: Callable[[str, float], None] | None = None,
    **kwargs: object,
) -> list[float | None]:
    """1 if a regular expression matches the whole completion, reasoning included, and 0 otherwise.

    A dot matches a new line too. A match that takes over a quarter of a second counts as none.

    Args:
        prompts: The prompts, as strings or chats.
        completions: The completions, as strings or chats.
        pattern: For all rows, or as a column. A row whose pattern is None gets None.
        log_metric: TRL's function for logging a metric. It gets the number of matches that ran out of time.
        **kwargs: The other arguments that TRL gives a reward function.

    Examples:
        >>> regex_reward(completions=["<think>\\n</think>Yes", "Yes"], pattern="<think>.*</think>.*")
        [1.0, 0.0]
    """

    def matches(text: str, pattern: object) -> bool | None:
        try:
            return _compiled(pattern).fullmatch(text, timeout=_MATCH_SECONDS) is not None
        except (TimeoutError, MemoryError):
            return None

    texts = completion_texts(prompts, completions, log_metric=log_metric, **kwargs)
    return _scores(matches, texts, pattern, log_metric, "regex/timeouts")


@described(checked_arguments={"schema": _schema_text})
def json_schema_reward(
    prompts: Sequence[Text] | None = None,
    completions: Sequence[Text] = (),
    *,
    schema: Schema | Sequence[Schema | None],
    log_metric: Callable[[str, float], None] | None = None,
    **kwargs: object,
) -> list[float | None]:
    """1 if the reply after any reasoning is JSON that fits a JSON schema, with nothing around it, and 0 otherwise.

    A check that takes over a second counts as a failure. A `$ref` is never fetched from the network.

    Args:
        prompts: The prompts, as strings or chats.
        completions: The completions, as strings or chats.
        schema: A mapping or its JSON text, for all rows or as a column. A row whose schema is None gets None.
        log_metric: TRL's function for logging a metric. It gets the number of checks that ran out of time.
        **kwargs: The other arguments that TRL gives a reward function.

    Examples:
        >>> json_schema_reward(completions=['{"a": 1}', "[]"], schema={"type": "object", "required": ["a"]})
        [1.0, 0.0]
    """
    texts = completion_texts(prompts, completions, log_metric=log_metric, **kwargs)
    return _scores(_validator.fits, list(map(final_reply, texts)), schema, log_metric, "json_schema/timeouts")


def _scores(
    check: Callable[[str, object], bool | None],
    texts: Sequence[str],
    rule: object,
    log_metric: Callable[[str, float], None] | None,
    metric: str,
) -> list[float | None]:
    """`rule` is one for all texts, or a list. `check` gives None if it ran out of time."""
    rules = rule if isinstance(rule, list | tuple) else [rule] * len(texts)
    if len(rules) != len(texts):
        raise InputError(f"There are {len(rules)} patterns or schemas for {len(texts)} completions.")
    # Verdicts are kept, because a degenerate policy repeats itself.
    verdicts: dict[tuple[str, str], bool | None] = {}
    scores: list[float | None] = []
    for text, own_rule in zip(texts, rules, strict=True):
        if own_rule is None:
            scores.append(None)
            continue
        key = (text, repr(own_rule))
        if key not in verdicts:
            verdicts[key] = check(text, own_rule)
        scores.append(float(bool(verdicts[key])))
    if log_metric is not None:
        # TRL averages over ranks, so this makes it the batch's total.
        log_metric(metric, world_size() * list(verdicts.values()).count(None))
    return scores


class _Validator:
    """A schema's patterns, `uniqueItems` and recursion can each take unbounded time, so a process does the work."""

    def __init__(self) -> None:
        self._process: LimitedProcess | None = None
        self._lock = threading.Lock()

    def fits(self, text: str, schema: object) -> bool | None:
        schema_text = _schema_text(schema)
        with self._lock:
            if self._process is None or not self._process.is_usable:
                worker = "trl_shaping._utils.schema_worker"
                self._process = LimitedProcess(worker, _VALIDATION_SECONDS, _VALIDATION_BYTES)
            try:
                reply: bool | str | None = self._process.ask(text, schema_text)
            except WorkerDiedError:
                return None
        if isinstance(reply, str):
            raise InputError(f"The schema {schema_text:.100} cannot be used: {reply}.")
        return reply


_validator = _Validator()
