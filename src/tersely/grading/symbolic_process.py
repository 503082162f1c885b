"""The worker behind `SymbolicWorker`: a JSON line in, a JSON line out."""

import faulthandler
import json
import sys
import time
from dataclasses import replace
from typing import Any

import sympy
from math_verify import LatexExtractionConfig, parse, verify

from tersely.grading.equivalence import rounding_tolerance

_DIGITS = 60
_ORPHAN_SECONDS = 30
# Units were dealt with before; math-verify would take a trailing variable for one.
_PLAIN = replace(LatexExtractionConfig().normalization_config, units=False)


def same(gold: str, answer: str) -> bool:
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
    config = LatexExtractionConfig(normalization_config=_PLAIN)
    found = parse(
        f"${text}$",
        [config],
        fallback_mode="no_fallback",
        extraction_mode="first_match",
        parsing_timeout=None,
    )
    return found[0] if found else None


def main() -> None:
    replies, sys.stdout = sys.stdout, sys.stderr
    same(r"\frac{x^2}{\sqrt{2}}+\sin(\pi x)", r"(x+1)(x-1)")  # the parser is slow until it has been used
    print(json.dumps("ready"), file=replies, flush=True)
    for line in sys.stdin:
        # If the parent dies, nobody is left to kill a computation that never ends.
        faulthandler.dump_traceback_later(_ORPHAN_SECONDS, exit=True)
        start = time.perf_counter()
        try:
            verdict = same(*json.loads(line))
        except Exception:
            verdict = None
        faulthandler.cancel_dump_traceback_later()
        print(json.dumps([verdict, time.perf_counter() - start]), file=replies, flush=True)


if __name__ == "__main__":
    main()
