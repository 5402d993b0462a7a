"""Numbers that are equal for equal answers, so that a group is sorted without comparing every pair symbolically.

A fingerprint is a kind, a tolerance, and the logarithm's real and imaginary part for each of some values. An answer
can have several: `y = 2x` equals both the expression `2x` and the equation `2x - y = 0`. Only the worker imports this.
"""

from collections.abc import Iterator

import sympy
from sympy import Basic, Expr

from .comparison import members_of, parsed, solution_set, states_a_constraint, value_of
from .grader import EXACT, ROUNDED, Fingerprint


def fingerprints(answer: str) -> list[Fingerprint]:
    readings, _ = parsed(answer)
    if not readings or isinstance(readings[0], str):
        return []
    expression = solution_set(readings[0], answer)
    expression = readings[0] if expression is None else expression
    found = [_fingerprint("values", list(_values(expression)), ROUNDED if expression.has(sympy.Float) else EXACT)]
    if isinstance(expression, sympy.core.relational.Relational):
        found.append(_fingerprint("relation", _residual_ratios(expression), EXACT))
    return [fingerprint for fingerprint in found if fingerprint is not None]


def _values(expression: Basic) -> Iterator[Expr | None]:
    """The value of each part of a list, an interval or a matrix. Of `x = 5`, the value of its right side."""
    parts = expression.args if isinstance(expression, sympy.Union | sympy.And) else members_of(expression)
    if isinstance(expression, sympy.Equality):
        if states_a_constraint(expression):
            yield None
        else:
            yield from _values(expression.rhs)
    elif parts:
        for part in parts:
            yield from _values(part)
    elif expression not in (sympy.oo, -sympy.oo):
        value = value_of(expression)
        yield None if value is None else value.number


def _residual_ratios(relation: Basic) -> list[Expr | None]:
    """How left minus right changes from one point to two others, in proportion. Scaling the relation keeps that."""
    if not all(isinstance(side, sympy.Expr) for side in relation.args):
        return [None]
    residual = (relation.lhs - relation.rhs).as_numer_denom()[0]
    first, *others = (value_of(residual, point_number) for point_number in range(3))
    return [other.number / first.number - 1 if first and other and first.number else None for other in others]


def _fingerprint(kind: str, values: list[Expr | None], tolerance: float) -> Fingerprint | None:
    if any(value is None for value in values):
        return None
    logs = [complex(sympy.log(value).evalf()) for value in values if value != 0]
    # The order of a list's parts must not matter.
    logs.sort(key=lambda log: (round(log.real, 3), log.imag))
    pattern = "0" * (len(values) - len(logs)) + "n" * len(logs)
    parts = []
    for log in logs:
        parts += [log.real, log.imag]
    return Fingerprint(f"{kind} {pattern}", tolerance, parts)
