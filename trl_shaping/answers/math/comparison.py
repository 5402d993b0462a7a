"""math-verify's verdict, held to stricter rules. Only the worker process imports this."""

import re
import zlib
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import sympy
from math_verify import LatexExtractionConfig, parse, verify
from sympy import Basic

_DIGITS = 50
_EXACT_TOLERANCE = 1e-40
_SAME_DECIMAL_TOLERANCE = 1e-14
# math-verify rounds decimals to six places and chops small differences, so all tiny numbers would be equal.
_ROUNDED_DECIMAL_TOLERANCE = 1e-4

_LATEX = LatexExtractionConfig(normalization_config=replace(LatexExtractionConfig().normalization_config, units=False))
_INEQUALITIES = (sympy.Lt, sympy.Le, sympy.Gt, sympy.Ge, sympy.Ne)


class Value(NamedTuple):
    """An expression's value, with each variable set to a fixed number of its own."""

    number: sympy.Expr
    variables: frozenset[sympy.Symbol]
    has_decimal: bool


@lru_cache(maxsize=8192)
def parsed(answer: str) -> tuple[list[Basic | str], Value | None]:
    """math-verify's readings of the answer, and the value of the first."""
    found = parse(f"${answer}$", [_LATEX], extraction_mode="first_match", parsing_timeout=None)
    return found, value_of(found[0]) if found else None


def value_of(expression: Basic, point_number: int = 0) -> Value | None:
    if isinstance(expression, sympy.Equality) and expression.lhs.is_Symbol and not expression.rhs.has(expression.lhs):
        expression = expression.rhs
    # A percentage is an UnevaluatedExpr, and has two values: math-verify takes 35% for both 35 and 0.35.
    if not isinstance(expression, sympy.Expr) or expression.has(sympy.UnevaluatedExpr):
        return None
    try:
        point = {}
        for variable in expression.free_symbols:
            # The number depends only on the variable's name, so that all answers are evaluated at the same point.
            seed = zlib.crc32(f"{variable}{'#' * point_number}".encode())
            point[variable] = 1 + sympy.Rational(seed % 997 + 1, 1009)
        # A sum, a product or an integral is slow or undefined at a fractional point.
        if point and expression.has(sympy.Sum, sympy.Product, sympy.Integral):
            return None
        number = expression.evalf(_DIGITS, subs=point or None, strict=True)
        if all(part.is_Number and part.is_finite for part in number.as_real_imag()):
            return Value(number, frozenset(point), expression.has(sympy.Float))
    except MemoryError:
        raise
    except Exception:
        # sympy raises many kinds, and math-verify can still compare what has no value.
        return None
    return None


def _are_within(gold: Value, answer: Value, tolerance: float) -> bool:
    return bool(abs(gold.number - answer.number) <= tolerance * max(abs(gold.number), abs(answer.number)))


def _values_differ(gold: Value | None, answer: Value | None) -> bool:
    if gold is None or answer is None or gold.variables != answer.variables:
        return False
    is_rounded = gold.has_decimal or answer.has_decimal
    return not _are_within(gold, answer, _ROUNDED_DECIMAL_TOLERANCE if is_rounded else _EXACT_TOLERANCE)


def members_of(expression: Basic) -> list[Basic]:
    if isinstance(expression, sympy.Interval):
        return [expression.start, expression.end]
    return list(expression) if isinstance(expression, sympy.FiniteSet | sympy.Tuple | sympy.MatrixBase) else []


def _parts_differ(gold: Basic, answer: Basic) -> bool:
    def differ(one: Basic, other: Basic) -> bool:
        return _values_differ(value_of(one), value_of(other)) or _parts_differ(one, other)

    golds = members_of(gold)
    answers = members_of(answer)
    # A set forgets how often a part is written, as in the roots 1, 1, 2.
    written_golds = getattr(gold, "_unsorted_args", ())
    written_answers = getattr(answer, "_unsorted_args", ())
    if isinstance(gold, sympy.FiniteSet) and len(written_golds) > len(golds):
        for part in golds:
            matches = sum(not differ(part, other) for other in written_answers)
            if matches != written_golds.count(part):
                return True
        return False
    if len(golds) != len(answers):
        return False
    if isinstance(gold, sympy.FiniteSet) or isinstance(answer, sympy.FiniteSet):
        return any(all(differ(part, other) for other in answers) for part in golds)
    return any(map(differ, golds, answers))


def _is_name(side: Basic) -> bool:
    """Whether one side of an equation only names a quantity, as `x`, `f(2)`, `AB`, `sin t` and `(x, y)` do."""
    if isinstance(side, sympy.Symbol | sympy.Derivative | sympy.core.function.AppliedUndef):
        return True
    if isinstance(side, sympy.Pow):
        return bool(side.exp == -1 and _is_name(side.base))
    is_made_of_names = isinstance(side, sympy.Mul | sympy.Function | sympy.Tuple) or members_of(side)
    return bool(is_made_of_names) and all(map(_is_name, members_of(side) or side.args))


def states_a_constraint(answer: Basic) -> bool:
    """math-verify reads any equation as its right side, so `3x + y = 0` would be 0."""
    if isinstance(answer, sympy.Equality):
        left = value_of(answer.lhs)
        right = value_of(answer.rhs)
        is_true_sum = left and right and left.variables == right.variables and not _values_differ(left, right)
        return not (is_true_sum or _is_name(answer.lhs))
    return any(map(states_a_constraint, answer.args if isinstance(answer, sympy.And) else members_of(answer)))


def solution_set(expression: Basic, text: str) -> sympy.Set | None:
    """The set of a solved inequality in one variable, such as `1 < x <= 3` or `x < 1 or x = 3`. Otherwise None.

    math-verify would solve any inequality, and so would pay for copying the question's.
    """
    is_list = isinstance(expression, sympy.FiniteSet)
    parts = list(expression.args) if is_list else [expression]
    bounds = [bound for part in parts for bound in (part.args if isinstance(part, sympy.And) else [part])]
    if not all(isinstance(bound, (*_INEQUALITIES, sympy.Eq)) for bound in bounds):
        return None
    if not any(isinstance(bound, _INEQUALITIES) for bound in bounds) or len(expression.free_symbols) != 1:
        return None
    if not all(map(_is_solved, bounds)):
        return None
    sets = [part.doit().as_set() for part in parts]
    return (sympy.Intersection if re.search(r"\band\b", text) else sympy.Union)(*sets)


def _is_solved(bound: Basic) -> bool:
    """Whether it has a bare variable on one side and a number on the other."""
    left, right = bound.args
    return bool((left.is_Symbol and right.is_number) or (right.is_Symbol and left.is_number))


def _has(expression: Basic | str, *kinds: type) -> bool:
    return isinstance(expression, Basic) and bool(expression.has(*kinds))


def are_equal(gold: str, answer: str) -> bool:
    golds, gold_value = parsed(gold)
    answers, value = parsed(answer)
    if not (golds and answers) or _values_differ(gold_value, value):
        return False
    if not _has(golds[0], sympy.Equality) and states_a_constraint(answers[0]):
        return False
    gold_set = solution_set(golds[0], gold)
    answer_set = solution_set(answers[0], answer)
    if gold_set is not None or answer_set is not None:
        if answer_set is None and _has(answers[0], *_INEQUALITIES):
            return False
        golds = golds if gold_set is None else [gold_set]
        answers = answers if answer_set is None else [answer_set]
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
