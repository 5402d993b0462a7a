"""The process in which math-verify runs. It answers each JSON line, a list of one or two answers, with a JSON line.

One answer is parsed and evaluated, so that a hang can be blamed on it. Two are compared, the gold first.
"""

import contextlib
import json
import logging
import math
import signal
import sys
import zlib
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

import sympy
from math_verify import LatexExtractionConfig, parse, verify

_DIGITS = 50
_EXACT_TOLERANCE = 1e-40
_SAME_DECIMAL_TOLERANCE = 1e-14
# math-verify rounds decimals to six places and chops small differences, so all tiny numbers would be equal.
_ROUNDED_DECIMAL_TOLERANCE = 1e-4

_LATEX = LatexExtractionConfig(normalization_config=replace(LatexExtractionConfig().normalization_config, units=False))


class _Value(NamedTuple):
    """An expression's value, with each variable set to a fixed number of its own."""

    number: Any
    variables: frozenset[Any]
    has_decimal: bool


@lru_cache(maxsize=8192)
def _load(answer: str) -> tuple[list[Any], _Value | None]:
    parsed = parse(f"${answer}$", [_LATEX], extraction_mode="first_match", parsing_timeout=None)
    return parsed, _value(parsed[0]) if parsed else None


def _value(expression: Any) -> _Value | None:
    if isinstance(expression, sympy.Equality) and expression.lhs.is_Symbol and not expression.rhs.has(expression.lhs):
        expression = expression.rhs
    # A percentage is an UnevaluatedExpr, and has two values: math-verify takes 35% for both 35 and 0.35.
    if not isinstance(expression, sympy.Expr) or expression.has(sympy.UnevaluatedExpr):
        return None
    try:
        point = {v: 1 + sympy.Rational(zlib.crc32(str(v).encode()) % 997 + 1, 1009) for v in expression.free_symbols}
        if point and expression.has(sympy.Sum, sympy.Product, sympy.Integral):  # slow, or undefined, at such a point
            return None
        number = expression.evalf(_DIGITS, subs=point or None, strict=True)
        if all(part.is_Number and part.is_finite for part in number.as_real_imag()):
            return _Value(number, frozenset(point), expression.has(sympy.Float))
    except MemoryError:
        raise
    except Exception:  # sympy raises many kinds, and math-verify can still compare what has no value
        return None
    return None


def _are_within(gold: _Value, answer: _Value, tolerance: float) -> bool:
    return bool(abs(gold.number - answer.number) <= tolerance * max(abs(gold.number), abs(answer.number)))


def _values_differ(gold: _Value | None, answer: _Value | None) -> bool:
    if gold is None or answer is None or gold.variables != answer.variables:
        return False
    is_rounded = gold.has_decimal or answer.has_decimal
    return not _are_within(gold, answer, _ROUNDED_DECIMAL_TOLERANCE if is_rounded else _EXACT_TOLERANCE)


def _parts(expression: Any) -> list[Any]:
    if isinstance(expression, sympy.Interval):
        return [expression.start, expression.end]
    return list(expression) if isinstance(expression, sympy.FiniteSet | sympy.Tuple | sympy.MatrixBase) else []


def _parts_differ(gold: Any, answer: Any) -> bool:
    def differ(one: Any, other: Any) -> bool:
        return _values_differ(_value(one), _value(other)) or _parts_differ(one, other)

    golds, answers = _parts(gold), _parts(answer)
    if len(golds) != len(answers):
        return False
    if isinstance(gold, sympy.FiniteSet) or isinstance(answer, sympy.FiniteSet):
        return any(all(differ(part, other) for other in answers) for part in golds)
    return any(map(differ, golds, answers))


def _compare(gold: str, answer: str) -> bool:
    (golds, gold_value), (answers, value) = _load(gold), _load(answer)
    if _values_differ(gold_value, value):
        return False
    # Rounding to six places cannot match large decimals, such as 4.5e33 and 45e32.
    if (
        gold_value is not None
        and value is not None
        and not (gold_value.variables or value.variables or isinstance(golds[0], sympy.Equality))
        and (gold_value.has_decimal or value.has_decimal)
        and _are_within(gold_value, value, _SAME_DECIMAL_TOLERANCE)
    ):
        return True
    return verify(golds, answers, timeout_seconds=None) and not _parts_differ(golds[0], answers[0])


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
