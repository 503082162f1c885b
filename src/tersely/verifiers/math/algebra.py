"""Comparing two expressions with sympy. That can take for ever, so only worker processes import this."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import sympy
from math_verify import LatexExtractionConfig, parse, verify

from tersely.verifiers.math.equivalence import rounding_tolerance

_DIGITS = 60
_WARM_UP = (
    (r"\frac{x^2}{\sqrt{2}}+\sin(\pi x)", r"(x+1)(x-1)"),
    (r"y=2^{n-1}\cdot\log_2 3-|x|", r"3y=\binom{n}{2}+n!"),
    (r"\begin{pmatrix}1&-2\\\sqrt[3]{4}&i\end{pmatrix}", r"\lfloor e^{-1}\rfloor"),
)
# Units were dealt with before; math-verify would take a trailing variable for one.
_WITHOUT_UNITS = replace(LatexExtractionConfig().normalization_config, units=False)
_TARGETS = [LatexExtractionConfig(normalization_config=_WITHOUT_UNITS)]


def load() -> Callable[[str, str], bool]:
    """Return the comparison that a worker serves, after warming up the parser, which is slow at first."""
    for pair in _WARM_UP:
        _same(*pair)
    return _same


def _same(gold: str, answer: str) -> bool:
    first, second = _parse(gold), _parse(answer)
    if first is None or second is None:
        return False
    if isinstance(first, sympy.Eq) and isinstance(second, sympy.Eq):
        ratio = sympy.simplify((first.lhs - first.rhs) / (second.lhs - second.rhs))
        return bool(ratio.is_number and ratio.is_finite and ratio != 0)
    if all(isinstance(side, sympy.Expr) and side.is_number and side.is_finite for side in (first, second)):
        # math-verify rounds to six places, which makes all tiny numbers equal.
        x, y = (sympy.nsimplify(side, rational=True).evalf(_DIGITS) for side in (first, second))
        rounded = rounding_tolerance(gold) or rounding_tolerance(answer)
        return bool(abs(x - y) <= (sympy.Rational(rounded) if rounded else abs(x) / 10 ** (_DIGITS - 10)))
    return bool(verify(first, second, float_rounding=12, timeout_seconds=None, raise_on_error=True))


def _parse(text: str) -> Any:
    found = parse(
        f"${text}$",
        _TARGETS,
        fallback_mode="no_fallback",
        extraction_mode="first_match",
        parsing_timeout=None,
    )
    return found[0] if found else None
