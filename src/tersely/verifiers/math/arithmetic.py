"""Exact values of arithmetic in LaTeX or plain text, with no rounding and a bound on their size."""

import math
import re
from fractions import Fraction

_TOKEN = re.compile(
    r"\s*(\d*\.\d*\\overline\{\d+\}|(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?|\\[a-zA-Z]+|\*\*|\S)"
)
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}(?:[, ]\d{3})+(?:\.\d+)?")
_MIXED = re.compile(r"(?<![\d.^/])(\d+)(?:\s*\\frac\{(\d+)\}\{(\d+)\}| (\d+)/(\d+))")
_CLOSING = {"(": ")", "{": "}"}
_MOST_BITS = 100_000
_MOST_DEPTH = 40


class TooLargeError(ArithmeticError):
    """The value could not be worked out in reasonable time or memory."""


class _NotArithmeticError(Exception):
    pass


def exact_value(text: str) -> Fraction | None:
    """Evaluate a text exactly, or return None if it is not arithmetic on rational numbers.

    It raises `TooLargeError` if the value would take too much time or memory.
    """
    if is_grouped_number(text):
        text = re.sub("[, ]", "", text)
    if mixed := _MIXED.fullmatch(text.lstrip("-")):
        whole, top, bottom = filter(None, mixed.groups())
        text = f"{'-' if text.startswith('-') else ''}({whole}+{top}/{bottom})"
    try:
        return _Parser(_TOKEN.findall(text)).whole()
    except (_NotArithmeticError, ZeroDivisionError):
        return None


def is_grouped_number(text: str) -> bool:
    """Tell whether the text is one number with thousands separators."""
    return _THOUSANDS.fullmatch(text) is not None


class _Parser:
    """A recursive-descent parser that works out the value as it reads."""

    def __init__(self, tokens: list[str]) -> None:
        self._tokens = tokens[::-1]
        self._depth = 0

    def whole(self) -> Fraction:
        value = self._sum()
        if self._tokens:
            raise _NotArithmeticError
        return value

    def _accept(self, *tokens: str) -> str | None:
        return self._tokens.pop() if self._tokens and self._tokens[-1] in tokens else None

    def _sum(self) -> Fraction:
        value = self._product()
        while sign := self._accept("+", "-"):
            value = _checked(value + self._product() if sign == "+" else value - self._product())
        return value

    def _product(self) -> Fraction:
        value = self._signed()
        while True:
            if self._accept("*", r"\times", r"\cdot") or self._tokens[-1:] == ["("]:
                value = _checked(value * self._signed())
            elif self._accept("/", r"\div"):
                value = _checked(value / self._signed())
            else:
                return value

    def _signed(self) -> Fraction:
        negative = False
        while sign := self._accept("+", "-"):
            negative ^= sign == "-"
        self._depth += 1
        if self._depth > _MOST_DEPTH:
            raise TooLargeError
        value = self._atom()
        if self._accept("!"):
            value = _factorial(value)
        if self._accept("^", "**"):
            value = _power(value, self._signed())
        self._depth -= 1
        return -value if negative else value

    def _atom(self) -> Fraction:
        if self._accept(r"\frac"):
            return _checked(self._bracketed() / self._bracketed())
        if self._tokens and re.match(r"\.?\d|\.\\", self._tokens[-1]):
            return _literal(self._tokens.pop())
        return self._bracketed()

    def _bracketed(self) -> Fraction:
        opening = self._accept(*_CLOSING)
        if opening is None:
            raise _NotArithmeticError
        value = self._sum()
        if not self._accept(_CLOSING[opening]):
            raise _NotArithmeticError
        return value


def _literal(token: str) -> Fraction:
    if len(token) > 4000 or (len(token.lower().partition("e")[2].lstrip("+-0")) > 4 and "\\" not in token):
        raise TooLargeError
    fixed, _, repeating = token.removesuffix("}").partition(r"\overline{")
    if not repeating:
        return Fraction(token)
    places = len(fixed.partition(".")[2])
    return Fraction(f"0{fixed}0") + Fraction(int(repeating), (10 ** len(repeating) - 1) * 10**places)


def _bits(value: Fraction) -> int:
    return max(value.numerator.bit_length(), value.denominator.bit_length())


def _checked(value: Fraction) -> Fraction:
    if _bits(value) > _MOST_BITS:
        raise TooLargeError
    return value


def _power(base: Fraction, exponent: Fraction) -> Fraction:
    if abs(exponent) * (_bits(base) - 1) > _MOST_BITS:
        raise TooLargeError
    if exponent.denominator != 1:
        raise _NotArithmeticError
    return _checked(base**exponent.numerator)


def _factorial(value: Fraction) -> Fraction:
    if value.denominator != 1 or value < 0:
        raise _NotArithmeticError
    if value * _bits(value) > _MOST_BITS:
        raise TooLargeError
    return Fraction(math.factorial(value.numerator))
