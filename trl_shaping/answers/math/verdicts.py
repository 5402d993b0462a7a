"""From completions and golds to verdicts. The maths reward and the evaluation both call this."""

import re
from collections.abc import Sequence
from functools import cache

from .extraction import FinalAnswer, final_answer, gold_math_answer
from .grader import shared_grader
from .languages import are_in_a_known_language
from .notation import value_and_unit
from .tokens import is_expression, new_words, tokens

# These hold symbols and not words: the name before an equals sign, a subscript, an upright unit, and "mmHg".
_SYMBOLS = re.compile(
    r"^[^=]*=|_\{(?:[^{}]|\{[^{}]*\})*\}|\\(?:mathrm|operatorname) ?\{[^{}]*\}|\b[A-Za-z]{1,3}[A-Z][a-z]?\b"
)


def grade_maths(
    completions: Sequence[str], golds: Sequence[object], questions: Sequence[str], strict: bool = False
) -> list[tuple[str | None, bool | None]]:
    """Each completion's answer, and its verdict, which is None if the grader hit a limit.

    Args:
        strict: Refuse an answer with any word that is no unit, and in neither the gold nor the question.
    """
    # A group's rollouts share their gold, so each distinct gold is read once.
    distinct_golds = {repr(gold): gold for gold in golds}
    bare_golds = {key: gold_math_answer(gold) for key, gold in distinct_golds.items()}
    find_once = cache(final_answer)

    answers = []
    pairs = []
    for text, stored_gold in zip(completions, golds, strict=True):
        # Equal texts are read once, unless TRL's parsed message gave them different parts.
        answer = find_once(text) if type(text) is str else final_answer(text)
        gold = bare_golds[repr(stored_gold)]
        answers.append(answer)
        pairs.append((gold, _as_compared(stored_gold, gold, answer)))

    results = []
    for answer, (gold, _), question, verdict in zip(answers, pairs, questions, shared_grader.grade(pairs), strict=True):
        if verdict:
            verdict = _words_are_understood(answer.written, gold, question, strict)
        results.append((answer.value or None, verdict))
    return results


def _words_are_understood(written: str, gold: str, question: str, strict: bool) -> bool:
    """The comparison drops the words around a value. In a language that we do not know, one may mean "at least"."""
    if written == gold:
        return True
    answer = "".join(value_and_unit(written))
    if strict:
        return not new_words(answer, gold, question)
    words = new_words(_SYMBOLS.sub(" ", answer), gold, question)
    return are_in_a_known_language([word for word in words if len(word) > 1])


def _as_compared(stored_gold: object, gold: str, answer: FinalAnswer) -> str:
    """The answer's value, or the gold itself if the answer equals it before any trimming."""
    if answer.written == answer.value and not answer.rest and stored_gold == gold:
        return answer.value
    untrimmed = {" ".join(text.split()) for text in (answer.written, answer.rest)} - {answer.value, ""}
    if " ".join(str(stored_gold).split()) in {*untrimmed, answer.value} or " ".join(gold.split()) in untrimmed:
        return gold
    if untrimmed and not is_expression(value_and_unit(gold)[0]):
        wanted = tokens("".join(value_and_unit(gold)))
        return gold if any(tokens("".join(value_and_unit(text))) == wanted for text in untrimmed) else answer.value
    return answer.value
