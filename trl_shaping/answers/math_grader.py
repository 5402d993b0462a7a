"""Whether two maths answers are the same."""

import logging
import threading
from collections.abc import Iterable, Sequence
from fractions import Fraction
from functools import cache

from .math_notation import MAX_LENGTH, as_number, normalize, spelling, without_letter_unit
from .math_process import MathProcess

logger = logging.getLogger(__name__)


class MathGrader:
    """Thread-safe. Equal texts and plain numbers are settled at once, and the rest by math-verify in a subprocess."""

    def __init__(self, timeout: float = 5.0, memory_bytes: int = 2 * 1024**3) -> None:
        self.failures = 0
        self._timeout = timeout
        self._memory_bytes = memory_bytes
        self._process: MathProcess | None = None
        self._lock = threading.Lock()

    def grade(self, pairs: Sequence[tuple[str, str]]) -> list[bool | None]:
        """A verdict for each (gold, answer), or None where the answer hit the time or memory limit."""
        loaded: dict[str, bool] = {}
        normal = cache(normalize)
        # As written first: normalising reads "2e-1" and "100,200" as numbers, but not "2e - 1" and "100, 200".
        verdicts = {
            (gold, answer): _spelt_alike(gold, answer) or self._compare(normal(gold), normal(answer), loaded)
            for gold, answer in dict.fromkeys(pairs)
        }
        return [verdicts[pair] for pair in pairs]

    def classes(self, answers: Iterable[str]) -> dict[str, str]:
        """For each answer, one that stands for all those that equal it."""
        loaded: dict[str, bool] = {}
        normal = {answer: normalize(answer) for answer in answers}
        leaders: list[str] = []
        leader_of = {}
        # Equality is not transitive (x=1, 1, y=1), so a fixed order keeps the rollouts' order out of the result.
        for answer in sorted(set(normal.values()), key=lambda text: (len(text), text)):
            equal = (leader for leader in leaders if self._compare(leader, answer, loaded))
            leader_of[answer] = next(equal, answer)
            if leader_of[answer] == answer:
                leaders.append(answer)
        return {answer: leader_of[text] for answer, text in normal.items()}

    def _compare(self, gold: str, answer: str, loaded: dict[str, bool]) -> bool | None:
        if not answer or max(len(gold), len(answer)) > MAX_LENGTH:
            return gold == answer
        if _spelt_alike(gold, answer):
            return True
        gold_number = as_number(gold)
        if gold_number is not None:
            answer = without_letter_unit(answer)
            number = as_number(answer)
            if number is not None and not _may_be_rounded(number, gold_number):
                return number == gold_number
        for text in (gold, answer):
            if text not in loaded:
                loaded[text] = self._ask(text) is not None
            if not loaded[text]:
                return None
        return self._ask(gold, answer)

    def _ask(self, *answers: str) -> bool | None:
        with self._lock:
            if self._process is None or not self._process.is_usable:
                self._process = MathProcess(self._timeout, self._memory_bytes)
            reply = self._process.ask(*answers)
            if reply is None:
                self.failures += 1
                logger.warning(
                    "The maths grader hit its time or memory limit on %.200s, which counts as unequal (%d so far).",
                    " against ".join(answers),
                    self.failures,
                )
        return reply


def _spelt_alike(gold: str, answer: str) -> bool:
    gold, answer = spelling(gold), spelling(answer)
    is_word = gold.isalpha() and len(gold) > 1
    return gold == answer or (is_word and gold.lower() == answer.lower())


def _may_be_rounded(number: Fraction, gold: Fraction) -> bool:
    """Whether two numbers are so near that it is for math-verify to say if one is the other, rounded."""
    are_integers = number.denominator == gold.denominator == 1
    return not are_integers and 0 < abs(number - gold) < abs(gold) / 1000


shared_grader = MathGrader()
