"""Deciding whether two answers mean the same. Structure and arithmetic are settled here, without sympy."""

import re
from collections.abc import Callable, Sequence
from fractions import Fraction

from tersely.verifiers.math.arithmetic import TooLargeError, exact_value, is_grouped_number
from tersely.verifiers.math.latex import (
    PLAIN_NUMBER,
    is_enclosed,
    is_only_brackets,
    normalise,
    plain_text,
    split_outside_brackets,
)
from tersely.verifiers.math.texts import same_text
from tersely.verifiers.math.units import split_unit

Symbolic = Callable[[str, str], bool]

_SPELLINGS = re.compile(r"(.+?) ?\( ?(?:or|also|accept):? ([^()]+)\)")
_NAME = re.compile(r"\\?[a-zA-Z]+(?:_\{?\w+\}?)?(?: ?\([a-z, ]+\))?|\([a-z, ]+\)")
_LIST_SEPARATOR = r"[,;]\s*(?:and |or )?| and | or "
_RELATION = r"<|>|\\[lg]e(?![a-zA-Z])"
_DECIMAL = re.compile(r"-?\d*\.(\d+)")
_IN_BASE = re.compile(r"(-?\d[\dA-F.]*) ?_ ?\{?(\d+)\}?")
_ACCENTED = re.compile(r"[a-zA-Z]'+|\\(?:bar|overline|hat|tilde|d?dot)(?= ?\{?[a-zA-Z])")
_LONGEST_ANSWER = 1000
_ROUNDED_DIGITS = 6


def equivalent(
    gold: str,
    answer: str,
    symbolic: Symbolic,
    tolerance: float = 0.0,
    check_time: Callable[[], object] = lambda: None,
) -> bool:
    """Tell whether an answer means the same as the gold.

    `symbolic` compares two expressions that need algebra. `tolerance` is how far a number may be off, as a
    share of the gold. `check_time` is called at every step, and may raise to stop the comparison.
    """
    if gold.strip() == answer.strip():
        return True
    if max(len(gold), len(answer)) > _LONGEST_ANSWER:
        return False
    if is_only_brackets(gold):
        return gold.replace(" ", "") == plain_text(answer).replace("\\", "").replace(" ", "")
    try:
        return _Comparison(symbolic, tolerance, check_time).same(normalise(gold), normalise(answer))
    except (TooLargeError, RecursionError):
        return False


class _Comparison:
    """Compares two normalised answers, part by part.

    Each `_as_...` method tries one way of reading them, and returns None if that way does not apply.
    """

    def __init__(self, symbolic: Symbolic, tolerance: float, check_time: Callable[[], object]) -> None:
        self._check_time = check_time
        self._tolerance = Fraction(tolerance)
        self._symbolic = symbolic

    def same(self, gold: str, answer: str) -> bool:
        self._check_time()
        if _squeezed(gold) == _squeezed(answer):
            return True
        if not gold or not answer:
            return False
        if PLAIN_NUMBER.fullmatch(gold) and PLAIN_NUMBER.fullmatch(answer):  # the commonest case
            return self._as_quantity(gold, answer)
        for compare in (
            self._as_spellings,
            self._as_text,
            self._as_sequence,
            self._as_list,
            self._as_equation,
            self._as_range,
            self._as_tuple,
        ):
            if (verdict := compare(gold, answer)) is not None:
                return verdict
        return self._as_quantity(gold, answer)

    def _as_spellings(self, gold: str, answer: str) -> bool | None:
        """Compare with each spelling of a gold such as `grey (or gray)`."""
        if (spellings := _SPELLINGS.fullmatch(plain_text(gold))) is None:
            return None
        return any(self.same(one, answer) for one in (spellings[1], *re.split(", | or ", spellings[2])))

    def _as_text(self, gold: str, answer: str) -> bool | None:
        return same_text(plain_text(gold), plain_text(answer), marked_as_text="text" in gold)

    def _as_sequence(self, gold: str, answer: str) -> bool | None:
        """Compare as ordered lists, if one side is like [1, 2, 3], which cannot be an interval."""
        listed = [_listed(text) for text in (gold, answer)]
        if not any(listed):
            return None
        if " or " in answer and not listed[1]:
            return False
        golds, answers = (
            items or _components(text) or split_outside_brackets(text, _LIST_SEPARATOR)
            for items, text in zip(listed, (gold, answer), strict=True)
        )
        return self._all_same([*map(normalise, golds)], [*map(normalise, answers)])

    def _as_list(self, gold: str, answer: str) -> bool | None:
        """Compare as sets, bare lists or unions, which have no order."""
        golds, answers = _members(gold), _members(answer)
        if len(golds) > 1 and len(answers) == 1 and is_grouped_number(answer):
            answers = answer.split(",")
        if golds == [gold] and answers == [answer]:
            return None
        if len(golds) == 1 < len(answers):
            if is_enclosed(gold) and all("=" in member for member in answers):  # x = 1, y = 2 for (1, 2)
                return self.same(gold, f"({','.join(answers)})")
            return all(self.same(golds[0], member) for member in answers)
        if len(answers) == 1 < len(golds) == len(set(golds)):  # the gold may list one value's spellings
            return all(self.same(member, answers[0]) for member in golds)
        unmatched = list(answers)
        for member in golds:
            match = next((other for other in unmatched if self.same(member, other)), None)
            if match is None:
                return False
            unmatched.remove(match)
        return not unmatched

    def _as_equation(self, gold: str, answer: str) -> bool | None:
        """Compare where a side has an equals sign. `x = 3` matches `3`, but `2x = 10` does not match `10`."""
        golds, answers = (split_outside_brackets(text, r"=|\\in(?![a-z])") for text in (gold, answer))
        if len(golds) == len(answers) == 1:
            return None
        if len(golds) == 1:
            worked = _NAME.fullmatch(answers[0]) or not re.search(r"(?<![\\a-z])[a-z]", answers[0])
            return bool(worked or _names_a_quantity(answers[0], gold)) and self.same(gold, answers[-1])
        if len(answers) == 1:
            return _NAME.fullmatch(golds[0]) is not None and self.same(golds[-1], answer)
        if _squeezed(golds[0]) == _squeezed(answers[0]):
            return self.same(golds[-1], answers[-1])
        if _NAME.fullmatch(golds[0]) and "(" in golds[0] and _NAME.fullmatch(answers[0]):
            return self.same(golds[-1], answers[-1])  # f(x) = ... and y = ...
        return self._algebra(gold, answer)

    def _as_range(self, gold: str, answer: str) -> bool | None:
        """Compare inequalities as the intervals that they describe."""
        intervals = _interval(gold), _interval(answer)
        if intervals == (None, None):
            return None
        return self.same(intervals[0] or gold, intervals[1] or answer)

    def _as_tuple(self, gold: str, answer: str) -> bool | None:
        """Compare as tuples or intervals, where the order and the brackets count."""
        golds, answers = _components(gold), _components(answer)
        if golds is None and answers is None:
            return None
        if golds is None or answers is None:
            return "pmatrix" in gold + answer and self._symbolic(gold, answer)
        same_brackets = (gold[0], gold[-1]) == (answer[0], answer[-1]) or "pmatrix" in gold + answer
        return same_brackets and self._all_same(golds, answers)

    def _as_quantity(self, gold: str, answer: str) -> bool:
        """Compare as single values, whose units must agree if both have one."""
        (gold, gold_unit), (answer, unit) = split_unit(gold), split_unit(answer)
        if gold_unit and unit and not (gold_unit <= unit or unit <= gold_unit):
            return False
        if _squeezed(gold) == _squeezed(answer):
            return True
        if (gold_base := _IN_BASE.fullmatch(gold)) and (base := _IN_BASE.fullmatch(answer)):
            return gold_base.groups() == base.groups()
        try:
            gold_value, value = exact_value(gold), exact_value(answer)
        except TooLargeError:
            return _cancels(gold, answer) and self._symbolic(gold, answer)
        if gold_value is None or value is None:
            prose = re.search(r"(?<![\\a-zA-Z])[a-zA-Z]{2,} [a-zA-Z]{2,}", answer)
            return not prose and not _is_explosive(gold + answer) and self._algebra(gold, answer)
        # 35% is 0.35, and a question that asks for a percentage often has the bare 35 as its gold.
        scale = 100 if "%" in unit else Fraction(1, 100)
        if ("%" in gold_unit) != ("%" in unit) and gold_value * scale == value:
            return True
        close = abs(gold_value - value) <= self._tolerance * abs(gold_value)
        return close or _rounds_to(gold_value, answer) or _rounds_to(value, gold)

    def _algebra(self, gold: str, answer: str) -> bool:
        """Compare by algebra. Its parser drops primes and accents, so those are compared here first."""
        marks = [{mark.replace("overline", "bar") for mark in _ACCENTED.findall(t)} for t in (gold, answer)]
        return marks[0] == marks[1] and self._symbolic(gold, answer)

    def _all_same(self, golds: Sequence[str], answers: Sequence[str]) -> bool:
        return len(golds) == len(answers) and all(map(self.same, golds, answers))


def rounding_tolerance(text: str) -> Fraction | None:
    """Return how far a rounded decimal may lie from the true value, which is half its last place.

    Only a decimal with at least six places and six significant digits counts as rounded. Any other text gives
    None.
    """
    decimal = _DECIMAL.fullmatch(text)
    digits = len(re.sub(r"\D", "", text).lstrip("0"))
    if decimal is None or min(len(decimal[1]), digits) < _ROUNDED_DIGITS:
        return None
    # Past 15 digits, a float's own error shows, as in 0.30000000000000004.
    return max(Fraction(1, 2 * 10 ** len(decimal[1])), abs(Fraction(text)) / 10**15)


def _rounds_to(value: Fraction, decimal: str) -> bool:
    tolerance = rounding_tolerance(decimal)
    return tolerance is not None and abs(value - Fraction(decimal)) <= tolerance


def _squeezed(text: str) -> str:
    """Drop spaces, except between digits, where they separate the parts of a mixed number."""
    return re.sub(r"(?<!\d) | (?!\d)", "", text)


def _members(text: str) -> list[str]:
    """Split a set, a list or a union into its members. One with a plus-minus sign gives two."""
    if is_grouped_number(split_unit(text)[0]):
        return [text]
    members = split_outside_brackets(text, rf"{_LIST_SEPARATOR}|\\cup(?![a-z])")
    if len(members) == 1 and text.startswith(r"\{") and text.endswith(r"\}"):
        members = split_outside_brackets(text[2:-2], _LIST_SEPARATOR)
    return [
        member.replace(r"\pm", sign).strip()
        for member in members
        for sign in (("+", "-") if r"\pm" in member.replace(r"\pmod", "") else ("",))
    ]


def _names_a_quantity(side: str, value: str) -> bool:
    """Tell whether the left side of `side = value` is what a question asks for, like m+n.

    Otherwise the two form an equation that is still to be solved, like `2x = 10`.
    """
    if _has_variable(value):
        return False
    if re.fullmatch(r"\|\w+\||\\(?:angle|text|sin|cos|tan)\D*", side):
        return True
    terms = split_outside_brackets(side, "[-+]")
    several = len(set(re.findall("[a-zA-Z]", re.sub(r"\\[a-z]+", "", side)))) > 1
    return several and all(map(_has_variable, terms)) and not (value == "0" and re.search(r"\d", side))


def _has_variable(text: str) -> bool:
    return re.search("[a-zA-Z]", re.sub(r"\\text\{[^{}]*\}|\\[a-z]+", "", text)) is not None


def _listed(text: str) -> list[str] | None:
    """Take apart a list in square brackets that has quoted items, or more than an interval's two."""
    if not (is_enclosed(text) and text[0] + text[-1] == "[]"):
        return None
    items = split_outside_brackets(text[1:-1], ",")
    return items if len(items) > 2 or items[0].startswith(("'", '"')) else None


def _components(text: str) -> list[str] | None:
    """Split a tuple, an interval or a column vector into its entries, or return None for anything else."""
    if is_enclosed(text) and len(parts := split_outside_brackets(text[1:-1], ",")) > 1:
        return parts
    column = re.fullmatch(r"\\begin\{pmatrix\}([^&]*)\\end\{pmatrix\}", text)
    return [cell.strip() for cell in column[1].split("\\\\") if cell.strip()] if column else None


def _interval(text: str) -> str | None:
    """Rewrite an inequality in one variable, such as 2 < x <= 7, as an interval."""
    sides, signs = split_outside_brackets(text, _RELATION), re.findall(_RELATION, text)
    rising = {sign in ("<", r"\le") for sign in signs}
    if len(sides) not in (2, 3) or len(signs) != len(sides) - 1 or len(rising) != 1:
        return None
    if not rising.pop():
        sides, signs = sides[::-1], signs[::-1]
    if len(sides) == 2 and re.fullmatch("[a-zA-Z]", sides[0]):
        sides, signs = [r"-\infty", *sides], ["<", *signs]
    elif len(sides) == 2:
        sides, signs = [*sides, r"\infty"], [*signs, "<"]
    if not re.fullmatch(r"[a-zA-Z]|\\[a-z]+", sides[1]):
        return None
    return f"{'(' if signs[0] in '<>' else '['}{sides[0]},{sides[2]}{')' if signs[1] in '<>' else ']'}"


def _is_explosive(text: str) -> bool:
    """Tell whether the text has a tower of powers, or a bracket to a power of three digits."""
    return re.search(r"\^\{?\d+\^\{?\d+\^|\)\^\{?\d{3}", _squeezed(text)) is not None


def _cancels(gold: str, answer: str) -> bool:
    """Tell whether factorials that are too large to work out may still cancel each other."""
    return (gold + answer).count("!") > 1 and "^" not in gold + answer
