"""Whether two maths answers are the same."""

import logging
import math
import re
import threading
from collections.abc import Iterable, Sequence
from fractions import Fraction
from itertools import product
from typing import Any, NamedTuple

from ..._utils.limited_process import LimitedProcess, WorkerDiedError
from ..words import content_words, words_in
from .literals import is_literal, literal_verdict, split_option_label, with_cases_apart
from .names import values_of_parts, with_argument_of
from .notation import MAX_LENGTH, as_number, normalize, spelling, value_and_unit
from .tokens import differ_in_one_number, has_numbers_side_by_side, is_expression, tokens
from .units import bare_value, units_differ

logger = logging.getLogger(__name__)

# A fingerprint's tolerance depends on whether its answer has a decimal, which may be rounded.
EXACT = 1e-11
ROUNDED = 1e-4
_ATTEMPTS = 3
_DECIMAL_COMMA = re.compile(r"^([-+]?\d+),(?=\d+(?:\\%)?$)")
# Greek letters and symbols such as ℝ belong to maths, so they do not count as foreign.
_FOREIGN_LETTER = re.compile(r"[^\W\d_A-Za-z\u0370-\u03ff\u2100-\u214f]")


class Fingerprint(NamedTuple):
    """Two answers can be equal only if they have fingerprints of one kind whose logarithms agree within `tolerance`."""

    kind: str
    tolerance: float = 0.0
    logs: Sequence[float] = ()


class MathClass(NamedTuple):
    """Equal answers. `leader` is the shortest of them, and `name` is the same in another group with other spellings."""

    leader: str
    name: str


class MathGrader:
    """Thread-safe. Equal texts and plain numbers are settled at once, and the rest by math-verify in a subprocess."""

    def __init__(self, timeout: float = 5.0, memory_bytes: int = 2 * 1024**3) -> None:
        self.failures = 0
        self._timeout = timeout
        self._memory_bytes = memory_bytes
        self._process: LimitedProcess | None = None
        self._lock = threading.Lock()

    def grade(self, pairs: Sequence[tuple[str, str]]) -> list[bool | None]:
        """A verdict for each (gold, answer), or None where one of them hit the time or memory limit."""
        loaded: dict[str, bool] = {}
        verdicts = {pair: self._verdict(*pair, loaded) for pair in dict.fromkeys(pairs)}
        return [verdicts[pair] for pair in pairs]

    def classes(self, answers: Iterable[str]) -> dict[str, MathClass]:
        """The class of each answer.

        Each answer is evaluated once, at fixed points. Only answers whose values agree there are compared exactly.
        """
        loaded: dict[str, bool] = {}
        normal = {answer: _value_part(answer) for answer in answers}
        distinct = sorted(set(normal.values()), key=lambda text: (len(text), text))
        leaders: dict[str, list[Fingerprint]] = {}
        leader_of = {}
        # Equality is not transitive (x=1, 1, y=1), so a fixed order keeps the rollouts' order out of the result.
        for answer in distinct:
            prints = self._fingerprints(answer)
            near = (leader for leader, theirs in leaders.items() if _may_be_equal(prints, theirs))
            leader_of[answer] = next((leader for leader in near if self._compare(leader, answer, loaded)), answer)
            if leader_of[answer] == answer:
                leaders[answer] = prints
        classes = {leader: MathClass(leader, _class_name(leader, prints)) for leader, prints in leaders.items()}
        return {answer: classes[leader_of[text]] for answer, text in normal.items()}

    def _verdict(self, written_gold: str, written: str, loaded: dict[str, bool]) -> bool | None:
        # The texts are first compared as written. Normalising would read "2e-1" as a number, but not "2e - 1".
        if _spelt_alike(written_gold, written):
            return True
        gold, gold_unit = value_and_unit(written_gold)
        answer, unit = value_and_unit(written)
        if not gold or units_differ(gold_unit, unit or _after_the_number(answer)):
            return False
        # A gold such as "3 ft 5 in" has several units, and no one value.
        if gold_unit and not is_expression(gold) and (unit or words_in(gold)):
            return tokens(gold + gold_unit) == tokens(answer + unit)
        if gold_unit and not _has_the_golds_words(gold_unit, answer, unit):
            return False
        whole = self._compare(gold, with_argument_of(gold, answer), loaded)
        if whole is not False or "," not in gold or re.match(r"[(\[]|\\\{", gold):
            return whole
        # The gold is a bare list. It names none of its parts, or it gives one answer in several spellings.
        if "=" not in gold and (values := values_of_parts(answer + unit)):
            return self._compare(gold, values, loaded)
        spellings = [normalize(part) for part in gold.split(", ")]
        if len(set(spellings)) == len(spellings) > 1 and not re.search(r",|\\\{", answer):
            return all(self._compare(part, answer, loaded) for part in spellings)
        return False

    def _fingerprints(self, answer: str) -> list[Fingerprint]:
        spelt = Fingerprint(f"spelt {spelling(answer).lower()}")
        number = as_number(answer.removesuffix(r"\%"))
        if number is not None:
            values = (number, number / 100) if answer.endswith("%") else (number,)
            return [_number_fingerprint(value, is_rounded="." in answer) for value in values]
        if len(answer) > MAX_LENGTH or is_literal(answer) or not is_expression(answer):
            # Such answers are compared without the worker, so they all get one fingerprint.
            return [spelt, Fingerprint("literal")]
        # The worker's reply is JSON, so each fingerprint arrives as a list of its fields.
        reply = self._ask("fingerprints", answer) or []
        return [spelt, *(Fingerprint(*fields) for fields in reply)]

    def _compare(self, gold: str, answer: str, loaded: dict[str, bool]) -> bool | None:
        if not answer or max(len(gold), len(answer)) > MAX_LENGTH:
            return gold == answer
        if _spelt_alike(gold, answer):
            return True
        gold_label, gold_value = split_option_label(gold)
        label, value = split_option_label(answer)
        if gold_label and label and (gold_label != label or not (gold_value and value)):
            return gold_label == label
        if gold_label and gold_value:
            gold = normalize(gold_value)
        if label and value:
            answer = normalize(value)
        if as_number(gold.removesuffix(r"\%")) is not None:
            answer = _DECIMAL_COMMA.sub(r"\1.", _bare(answer))
        if _spelt_alike(gold, answer):
            return True
        verdict = literal_verdict(gold, answer)
        if verdict is None:
            verdict = _number_verdict(gold, answer)
        if verdict is not None:
            return verdict
        if not is_expression(gold):
            return tokens(gold) == tokens(answer)
        # math-verify would add the numbers, drop the letters, and overlook a number that it does not use.
        if has_numbers_side_by_side(answer) or _FOREIGN_LETTER.search(answer) or differ_in_one_number(gold, answer):
            return False
        gold, answer = with_cases_apart(gold, answer)
        # A gold gets a second try, since one stall of the machine would otherwise cost all its answers their reward.
        for text, tries in ((gold, 2), (answer, 1)):
            if text not in loaded:
                loaded[text] = any(self._ask("load", text) is not None for _ in range(tries))
            if not loaded[text]:
                return None
        return self._ask("compare", gold, answer)

    def _ask(self, *request: str) -> Any:
        """The worker's reply, or None if the request hit a limit. A worker that dies is replaced and asked again."""
        with self._lock:
            for attempt in range(1, _ATTEMPTS + 1):
                try:
                    if self._process is None or not self._process.is_usable:
                        self._process = None
                        self._process = LimitedProcess(f"{__package__}.worker", self._timeout, self._memory_bytes)
                    reply = self._process.ask(*request)
                    break
                except WorkerDiedError:
                    # A worker that cannot even start is no fault of this answer's.
                    if attempt == _ATTEMPTS and self._process is None:
                        raise
                    reply = None
            if reply is None:
                self.failures += 1
                logger.warning(
                    "The maths grader hit its time or memory limit on %.200r, which counts as unequal (%d so far).",
                    " against ".join(request[1:]),
                    self.failures,
                )
        return reply


def spelling_class(answer: str) -> Fraction | str:
    """Equal for equal numbers and for texts that differ only in notation. It takes no symbolic work."""
    text = _value_part(answer)
    number = as_number(text)
    return spelling(text) if number is None else number


def _class_name(answer: str, fingerprints: Sequence[Fingerprint]) -> str:
    """An expression is named by its value at fixed points. Lists are named by spelling: fingerprints ignore order."""
    kinds = [fingerprint.kind for fingerprint in fingerprints[1:]]
    if kinds == ["values n"] and as_number(answer.removesuffix(r"\%")) is None:
        # Adding 0.0 turns -0.0 into 0.0, which must give the same name.
        return repr([round(part, 9) + 0.0 for part in fingerprints[1].logs])
    return str(spelling_class(answer))


def _value_part(answer: str) -> str:
    """The normalised answer. If a number stands in a sentence or after an option's label, only that number."""
    text = normalize(answer)
    if len(text) > MAX_LENGTH:
        return text
    bare = _bare(split_option_label(text)[1])
    return text if as_number(bare) is None else bare


def _bare(answer: str) -> str:
    bare = bare_value(answer)
    return answer if bare == answer else normalize(bare)


def _after_the_number(answer: str) -> str:
    """What follows the number in `5 m` or in a sentence. Elsewhere a letter is a variable."""
    bare = bare_value(answer)
    return "" if bare == answer else answer.rpartition(bare)[2]


def _has_the_golds_words(gold_unit: str, answer: str, unit: str) -> bool:
    """A gold's words count unless they are a known unit. In brackets they are a note, which an answer may leave out."""

    def stems(text: str) -> list[str]:
        return sorted(word.lower().removesuffix("s") for word in content_words(text))

    wanted = stems(gold_unit)
    if not wanted or (gold_unit.lstrip().startswith("(") and not stems(unit)):
        return True
    return wanted == stems(unit if _bare(answer) == answer else f"{answer} {unit}")


def _spelt_alike(gold: str, answer: str) -> bool:
    gold = spelling(gold)
    answer = spelling(answer)
    is_word = gold.isalpha() and len(gold) > 1
    return gold == answer or (is_word and gold.lower() == answer.lower())


def _number_verdict(gold: str, answer: str) -> bool | None:
    """Compares two plain numbers, or gives None if math-verify must decide.

    Beside a number with no per cent sign, 35% is both 35 and 0.35.
    """
    one = as_number(gold.removesuffix(r"\%"))
    other = as_number(answer.removesuffix(r"\%"))
    if one is None or other is None:
        return None
    pairs = [(one, other)]
    if gold.endswith("%") != answer.endswith("%"):
        pairs.append((one / 100, other) if gold.endswith("%") else (one, other / 100))
    if any(one == other for one, other in pairs):
        return True
    if "." in gold + answer and any(_may_be_rounded(*pair) for pair in pairs):
        return None
    return False


def _may_be_rounded(gold: Fraction, number: Fraction) -> bool:
    """Whether two numbers are so near that it is for math-verify to say if one is the other, rounded."""
    are_integers = number.denominator == gold.denominator == 1
    return not are_integers and abs(number - gold) < abs(gold) / 1000


def _number_fingerprint(number: Fraction, is_rounded: bool) -> Fingerprint:
    if number == 0:
        return Fingerprint("values 0")
    size = math.log(abs(number.numerator)) - math.log(number.denominator)
    tolerance = ROUNDED if is_rounded else EXACT
    angle = math.pi if number < 0 else 0.0
    return Fingerprint("values n", tolerance, (size, angle))


def _may_be_equal(ours: Sequence[Fingerprint], theirs: Sequence[Fingerprint]) -> bool:
    for one, other in product(ours, theirs):
        if one.kind != other.kind:
            continue
        tolerance = max(one.tolerance, other.tolerance)
        if all(abs(a - b) <= tolerance for a, b in zip(one.logs, other.logs, strict=True)):
            return True
    return False


shared_grader = MathGrader()
