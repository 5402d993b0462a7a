"""The process in which math-verify runs. It answers each JSON line, a list of one or two answers, with a JSON line.

One answer is parsed and evaluated, so that a hang can be blamed on it. Two are compared, the gold first.
"""

import contextlib
import json
import logging
import math
import signal
import sys
from dataclasses import replace
from functools import lru_cache
from typing import Any

import sympy
from math_verify import LatexExtractionConfig, parse, verify

_DIGITS = 50
_EXACT_TOLERANCE = 1e-40
_SAME_DECIMAL_TOLERANCE = 1e-14
# math-verify rounds decimals to six places and chops small differences, so all tiny numbers would be equal.
_ROUNDED_DECIMAL_TOLERANCE = 1e-4

_LATEX = LatexExtractionConfig(normalization_config=replace(LatexExtractionConfig().normalization_config, units=False))


@lru_cache(maxsize=8192)
def _load(answer: str) -> tuple[list[Any], Any]:
    """What math-verify reads in the answer, and its value if it is a constant."""
    parsed = parse(f"${answer}$", [_LATEX], extraction_mode="first_match", parsing_timeout=None)
    return parsed, _value(parsed[0]) if parsed else None


def _value(expression: Any) -> Any:
    if isinstance(expression, sympy.Equality) and isinstance(expression.lhs, sympy.Symbol):
        expression = expression.rhs
    # A percentage is an UnevaluatedExpr, and has two values: math-verify takes 35% for both 35 and 0.35.
    if not isinstance(expression, sympy.Expr) or expression.free_symbols or expression.has(sympy.UnevaluatedExpr):
        return None
    try:
        value = expression.evalf(_DIGITS, strict=True)
        return value if all(part.is_Number and part.is_finite for part in value.as_real_imag()) else None
    except MemoryError:
        raise
    except Exception:
        return None


def _constants_agree(gold: Any, answer: Any, gold_value: Any, answer_value: Any) -> bool | None:
    """A verdict from the relative difference, or None where it is math-verify's to give."""
    difference, size = abs(gold_value - answer_value), max(abs(gold_value), abs(answer_value))
    if not (gold.has(sympy.Float) or answer.has(sympy.Float)):
        return None if difference <= _EXACT_TOLERANCE * size else False
    if difference <= _SAME_DECIMAL_TOLERANCE * size:
        return True
    return None if difference <= _ROUNDED_DECIMAL_TOLERANCE * size else False


def _parts_agree(gold: Any, answer: Any) -> bool:
    """False if two lists of constants that math-verify finds equal have members of different sizes."""
    if not all(isinstance(side, sympy.FiniteSet | sympy.Tuple | sympy.Interval) for side in (gold, answer)):
        return True
    golds, answers = ([(part, _value(part)) for part in side.args] for side in (gold, answer))
    constants = [(part, value) for part, value in answers if value is not None]
    return len(constants) != sum(value is not None for _, value in golds) or all(
        any(_constants_agree(part, other, value, other_value) is not False for other, other_value in constants)
        for part, value in golds
        if value is not None
    )


def _compare(gold: str, answer: str) -> bool:
    (golds, gold_value), (answers, answer_value) = _load(gold), _load(answer)
    if gold_value is not None and answer_value is not None:
        verdict = _constants_agree(golds[0], answers[0], gold_value, answer_value)
        is_equation = isinstance(golds[0], sympy.Equality)  # x = 1.5 is not y = 1.5
        if verdict is False or (verdict and not is_equation):
            return verdict
    return verify(golds, answers, timeout_seconds=None) and _parts_agree(golds[0], answers[0])


def _set_alarm(seconds: int) -> None:
    """SIGALRM's default action ends the process even inside C code, so a hung worker cannot outlive a killed run."""
    if hasattr(signal, "alarm"):
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(seconds)


def main(timeout: float, memory_bytes: int) -> None:
    replies, sys.stdout = sys.stdout, sys.stderr
    logging.disable(logging.WARNING)
    _compare("x+1", r"\frac{1}{2}")  # the parser builds its tables on first use, which is no answer's fault
    with contextlib.suppress(ImportError, ValueError, OSError):  # Windows and macOS have only the time limit
        import resource

        resource.setrlimit(resource.RLIMIT_AS, (memory_bytes, memory_bytes))
    print("true", file=replies, flush=True)
    for line in sys.stdin:
        answers = json.loads(line)
        _set_alarm(math.ceil(timeout) + 1)
        reply = _compare(*answers) if len(answers) == 2 else bool(_load(*answers))
        _set_alarm(0)
        print(json.dumps(reply), file=replies, flush=True)


if __name__ == "__main__":
    main(float(sys.argv[1]), int(sys.argv[2]))
