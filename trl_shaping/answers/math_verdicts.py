"""From completions and golds to verdicts. The maths reward and the evaluation both call this."""

from collections.abc import Sequence

from .math_extraction import FinalAnswer, final_answer, gold_math_answer
from .math_grader import shared_grader
from .math_notation import value_and_unit
from .math_tokens import has_only_known_words, is_expression, tokens


def grade_maths(
    completions: Sequence[str], golds: Sequence[object], questions: Sequence[str] | None = None
) -> list[tuple[str | None, bool | None]]:
    """Each completion's answer, and its verdict, which is None if the grader hit a limit.

    Args:
        questions: If given, the grading is strict: each word of an answer must be known.
    """
    read = {key: gold_math_answer(gold) for key, gold in {repr(gold): gold for gold in golds}.items()}
    # Equal texts are graded once, unless TRL's parsed message gave them different parts.
    distinct = {text: final_answer(text) for text in {text for text in completions if type(text) is str}}
    found = [distinct[text] if type(text) is str else final_answer(text) for text in completions]
    rows = list(zip(golds, (read[repr(gold)] for gold in golds), found, strict=True))
    texts = [_as_compared(*row) for row in rows]
    verdicts = shared_grader.grade([(gold, text) for (_, gold, _), text in zip(rows, texts, strict=True)])
    for i, question in enumerate(questions or ()):
        written = "".join(value_and_unit(found[i].written))
        verdicts[i] = verdicts[i] and has_only_known_words(written, rows[i][1], question)
    return [(answer.value or None, verdict) for answer, verdict in zip(found, verdicts, strict=True)]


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
