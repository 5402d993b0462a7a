"""What each rollout answered, and which rollouts of a group gave the same answer."""

import hashlib
import json
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from .._utils.errors import InputError
from .._utils.names import resolve
from .choices import TEN_OPTIONS, extract_choices, gold_choices, option_letters, read_bare_list, read_choices
from .math.extraction import extract_math_answer
from .math.grader import MathClass, shared_grader, spelling_class
from .parts import CALL, REPLY, texts_of
from .tags import answer_block
from .transcript import Text

# It gives a text's answer, or None. Equal values are the same answer.
AnswerExtractor = Callable[[str], Hashable]


@dataclass(frozen=True)
class MathAnswer:
    """An answer that is compared by value and not by spelling."""

    text: str


class Reading(NamedTuple):
    # The answer is None if it cannot be read.
    answer: Hashable
    # This is None unless the gold is a set of options.
    has_gold_option: bool | None = None


# It is called with a completion's text, its gold and its prompt.
AnswerReader = Callable[[str, object, Any], Reading]


def answer_reader(extractor: str | AnswerExtractor) -> AnswerReader:
    """The reader for "auto", "choices", "math", "actions", an extractor, or the dotted path of one."""
    built_in: dict[str, AnswerReader] = {
        "auto": _read_either,
        "choices": _read_choices,
        "math": _read_math,
        "actions": _read_actions,
    }
    if isinstance(extractor, str) and extractor in built_in:
        return built_in[extractor]
    extract = resolve("answer_extractor", extractor, built_in)
    if not callable(extract):
        raise InputError(f"answer_extractor must be {', '.join(built_in)} or a function, but got {extractor!r}.")

    def read(text: str, gold: object, prompt: Text | None = None) -> Reading:
        answer = extract(text)
        # Answers are compared by hashing.
        if isinstance(answer, set):
            answer = frozenset(answer)
        elif isinstance(answer, list):
            answer = tuple(answer)
        options = _gold_options(gold)
        if options is None:
            return Reading(answer)
        if isinstance(answer, frozenset):
            return Reading(answer, bool(answer & options))
        return _read_either(text, gold, prompt)._replace(answer=answer)

    return read


def answer_ids(answers: Sequence[Hashable], by_value: bool = True) -> list[int]:
    """One integer per answer of a group, equal for equivalent answers. Unreadable ones share an id.

    Without `by_value` there is no symbolic work, so `1/2` equals `0.5`, but `x + x` differs from `2x`.
    """
    return answer_ids_and_keys(answers, by_value)[0]


def answer_ids_and_keys(answers: Sequence[Hashable], by_value: bool) -> tuple[list[int], list[int]]:
    """`answer_ids`, and for each answer a hash that it also has in other groups. An unreadable answer's is 0."""
    texts = {answer.text for answer in answers if isinstance(answer, MathAnswer)}
    class_of = shared_grader.classes(texts) if by_value else {text: _spelt_class(text) for text in texts}
    classes = [class_of[answer.text] if isinstance(answer, MathAnswer) else answer for answer in answers]
    ids = {kind: number for number, kind in enumerate(dict.fromkeys(classes))}
    keys = {kind: text_key(kind.name if isinstance(kind, MathClass) else answer_as_text(kind)) for kind in ids}
    return [ids[kind] for kind in classes], [keys[kind] for kind in classes]


def answers_or_texts(answers: Sequence[Hashable], text_keys: Sequence[int]) -> Sequence[Hashable]:
    """What tells a group's rollouts apart. With no readable answer, as with code, only identical texts are repeats."""
    if any(answer is not None for answer in answers):
        return answers
    return [f"text {key}" for key in text_keys]


def answer_as_text(answer: Hashable) -> str | None:
    if isinstance(answer, frozenset):
        return ", ".join(sorted(map(str, answer)))
    if isinstance(answer, MathAnswer):
        return answer.text
    return None if answer is None else str(answer)


def _spelt_class(text: str) -> MathClass:
    name = str(spelling_class(text))
    return MathClass(name, name)


def text_key(name: str | None) -> int:
    """A hash of the text. It has 52 bits, which a float64 column of the rollout log holds exactly."""
    return 0 if name is None else int(hashlib.sha256(name.encode(errors="replace")).hexdigest()[:13], 16)


def _read_choices(text: str, gold: object, prompt: Text | None = None) -> Reading:
    options = _gold_options(gold)
    chosen = extract_choices(text, option_letters(options) if options else TEN_OPTIONS, prompt)
    return Reading(chosen or None, bool(chosen & options) if options else None)


def _read_math(text: str, gold: object, prompt: Text | None = None) -> Reading:
    answer = extract_math_answer(text)
    return Reading(None if answer is None else MathAnswer(answer))


def _read_actions(text: str, gold: object, prompt: Text | None = None) -> Reading:
    """The tool calls in order. An episode of several turns with no calls, as in a text game, acts by its replies."""
    replies = texts_of(text, REPLY)
    actions = texts_of(text, CALL) or (replies if len(replies) > 1 else [])
    return Reading("\n".join(map(_canonical_call, actions)) or None)


def _canonical_call(call: str) -> str:
    """The call in one spelling, whatever its spacing and the order of its JSON keys."""
    name, brace, arguments = call.partition("{")
    with suppress(ValueError, RecursionError):
        call = name + json.dumps(json.loads(brace + arguments), sort_keys=True, ensure_ascii=False)
    return " ".join(call.split())


def _read_either(text: str, gold: object, prompt: Text | None = None) -> Reading:
    answer = extract_math_answer(text) or ""
    # A gold such as "ab" is a product of variables, and not the options A and B.
    is_variable = isinstance(gold, str) and gold.isalpha() and gold.islower()
    options = None if is_variable else _gold_options(gold)
    if options:
        chosen = read_choices(answer_block(text) or answer, option_letters(options), prompt)
        return Reading(chosen or None, bool(chosen & options))
    listed = read_bare_list(answer, TEN_OPTIONS) if gold is None else None
    return Reading(listed or (MathAnswer(answer) if answer else None))


def _gold_options(gold: object) -> frozenset[str] | None:
    try:
        return gold_choices(gold)
    except InputError:
        return None
