"""The worker behind `SymbolicWorker`: a JSON line in, a JSON line out."""

import json
import os
import signal
import sys
import time
from dataclasses import replace
from typing import Any, TextIO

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


def _serve(replies: TextIO) -> None:
    for line in sys.stdin:
        gold, answer, seconds = json.loads(line)
        # The alarm ends the process even inside one huge multiplication, where no exception could be raised.
        _set_alarm(seconds)
        start = time.perf_counter()
        try:
            verdict = same(gold, answer)
        except Exception:
            verdict = None
        _set_alarm(0)
        print(json.dumps([verdict, time.perf_counter() - start]), file=replies, flush=True)


def _set_alarm(seconds: float) -> None:
    if sys.platform != "win32":
        signal.setitimer(signal.ITIMER_REAL, seconds)


def main() -> None:
    """Answer questions in a forked child, so that after a time-out the next one is ready at once."""
    if sys.platform != "win32":
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
    replies, sys.stdout = sys.stdout, sys.stderr
    for pair in _WARM_UP:  # the parser is slow until it has been used
        same(*pair)
    print(json.dumps("ready"), file=replies, flush=True)
    while sys.platform != "win32" and (child := os.fork()):
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        if status == 0:
            return
        print(json.dumps(["timeout" if status == -signal.SIGALRM else None, 0]), file=replies, flush=True)
    _serve(replies)


if __name__ == "__main__":
    main()
