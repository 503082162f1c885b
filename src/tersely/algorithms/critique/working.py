"""Checking what a text's own calculations prove about its answer, with no model asked.

A calculation may be written in signs or in words.
"""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from fractions import Fraction
from itertools import pairwise
from typing import Literal

from tersely.verifiers.math.arithmetic import TooLargeError, exact_value
from tersely.verifiers.math.latex import normalise
from tersely.verifiers.math.units import is_measure, split_unit

_N = r"\d+(?:\.\d+)?"
_OPERAND = rf"(?:the )?({_N})(?: (?!(?:from|to|and|by|plus|minus|times|is|of|x)\b)[a-z]{{2,}}){{0,2}}"
_GIVES = (
    r"(?:,? (?:which |that |we |you |to ){0,2}(?:gives?|equals?|is|gets?|leaves?|makes?|yields)(?: us)?|:)"
    rf" (?={_N}(?!\d| ?[-+*/]))"
)
_REWRITES = [
    (re.compile(pattern, re.IGNORECASE), replacement)
    for pattern, replacement in [
        (r"<<[^<>]*>>|\\?\$|[€£]|\\[()\[\]]|\\left|\\right|\*\*(?!\d)|\\[,!]|(?<=\d),(?=\d{3}\b)", ""),
        (r"\\(?:boxed|text)\{([^{}]*)\}", r" \1"),
        (r"(?<![\w.])\.(?=\d)", "0."),
        (r"\\[dt]?frac\{([^{}]*)\}\{([^{}]*)\}", r"((\1)/(\2))"),
        (r"[ \t]+", " "),
        (r" ?\n ?(?==)", " "),
        (r"(?<![\d.)])(\d+)(?: ?\(\(| )(\d+)(?:\)/\((\d+)\)\)|/(\d+))", r"(\1+\2/\3\4)"),
        (r"[−–]", "-"),
        (r"(?<=\d)(?=(?:[cmk]m|kg|ml|lbs?|oz|ft)\b)", " "),
        (r"(?<=\d)/[a-z]{2,}", ""),
        (r"\\times|\\cdot|[×·]|(?<=[\d)]) ?x ?(?=[\d(])|(?<= )(?:times|multiplied by)(?= \d)", " * "),
        (r"\\div|÷|(?<= )divided by(?= \d)", " / "),
        (r"(?<= )plus(?= \d)", "+"),
        (r"(?<= )minus(?= \d)", "-"),
        (r" +", " "),
        (rf"\b(?:add(?:ing)?|sum of) {_OPERAND} (?:and|to) {_OPERAND}{_GIVES}", r"\1 + \2 = "),
        (rf"\bsubtract(?:ing)? {_OPERAND} from {_OPERAND}{_GIVES}", r"\2 - \1 = "),
        (rf"\bmultiply(?:ing)? {_OPERAND} (?:by|and) {_OPERAND}{_GIVES}", r"\1 * \2 = "),
        (rf"\bdivid(?:e|ing) {_OPERAND} by {_OPERAND}{_GIVES}", r"\1 / \2 = "),
        (rf"([-+*/] {_N}) (?:is equal to|equals|is|makes|gives)(?= -?\d)", r"\1 ="),
    ]
]
_LABEL = (
    r"(?: \(?(?!(?:and|so|or|then|which|mod|remainder)\b)"
    r"[A-Za-z][a-z']+(?:-[a-z]{2,})?\)?(?:/[a-z]{2,})?){1,5}"
    r"(?= ?[-+*/=] )"
)
_TERM = rf"\(*-?{_N}\)*(?:{_LABEL})?"
_CHAIN = re.compile(rf"{_TERM}(?: ?[-+*/=^] ?{_TERM})+")
# A chain that touches one of these is part of something that plain arithmetic cannot judge.
_BEFORE = re.compile(r"(?:[\w.!}]|(?:[-+*/^_{]|\\[a-z]+|(?:[\d%]|half|third|quarter)s? of|\bmod|[\d)%]) ?)\Z")
_AFTER = re.compile(
    r"[a-zA-Z!_{]|\.\.|,-?\d|"
    r" ?(?:[-+*/^%(\\]|\d|[a-z]\b(?! [a-z]{2}))|,? (?:with (?:a )?)?(?:remainder|R|mod)"
)

Finding = Literal["derived", "false_arithmetic", "no_working", "undecided"]

_SPELLED = {
    2: "two|twice|double|half|pair", 3: "three|triple|third", 4: "four|quarter", 5: "five", 6: "six",
    7: "seven|week", 8: "eight", 9: "nine", 10: "ten", 11: "eleven", 12: "twelve|dozen",
}  # fmt: skip
# An unknown or a LaTeX command, which plain arithmetic cannot evaluate.
_ALGEBRA = re.compile(
    r"\b\d*[a-zA-Z] ?[-+*/^=] ?[\d(\\]|[+*] ?\d*[a-zA-Z]|[\w)}][\^_][\d{a-z]|"
    r"\b\d+[a-z] ?=|\\(?!boxed|text)[a-z]{2,}|\b[a-z]\("
)
_EQUALS = r"(?:=|\\equiv|\\approx)[\s&$€£\\(]*(?:boxed ?\{)?\s*(?:\\?\$)?"


@dataclass(frozen=True)
class Calculation:
    """One calculation in a text. `holds` says whether it is true, or is None if units leave that open."""

    operands: frozenset[Fraction]
    result: Fraction
    holds: bool | None


def check_working(text: str, question: str, answer: str) -> Finding:
    """Follow the calculations that lead to the answer, and say what they show.

    The finding is `derived` if they work it out, `false_arithmetic` if it rests on a false step, `no_working`
    if they only restate it, and `undecided` if arithmetic cannot tell.
    """
    steps, value = list(dict.fromkeys(calculations(text))), _number(answer)
    if reaching := [step for step in steps if step.result == value]:
        stated = _numbers_in(question)
        # A false step does no harm where a true one takes it back.
        proven = {step.result for step in steps if step.holds is not False}
        if any(step.result not in proven for step in _leading_to(reaching, steps, stated)):
            return "false_arithmetic"
        results = {step.result for step in steps} | _results(text)
        spelled = {n for n, words in _SPELLED.items() if re.search(rf"\b(?:{words})s?\b", question, re.I)}
        sound = (step for step in reaching if step.holds is not False)
        if any(_is_grounded(step, results, stated, spelled) for step in sound):
            return "derived"
        if not has_algebra(text):
            return "no_working"
    equated = [*re.finditer(_EQUALS + answer_pattern(answer).pattern, text)]
    return "derived" if equated and has_algebra(text[: equated[-1].start()]) else "undecided"


def has_algebra(text: str) -> bool:
    """Tell whether a text has an unknown or a LaTeX command, which plain arithmetic cannot evaluate."""
    return bool(_ALGEBRA.search(text.replace("**", "")))  # ** is Markdown's bold type, and not a power


def answer_pattern(*forms: str) -> re.Pattern[str]:
    """Match any form of an answer where it stands alone, however it is spaced and its digits are grouped."""
    spellings = "|".join(_spelling(form.strip()) for form in forms if form.strip()) or "(?!)"
    return re.compile(rf"(?<![\w^])(?<!\d[.,])(?:{spellings})(?!\d|[.,]\d|(?<=[^\W\d])\w)")


def calculations(text: str) -> Iterator[Calculation]:
    """Find the equations of plain arithmetic in a text, and check each."""
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    for chain in _CHAIN.finditer(text):
        before = text[max(0, chain.start() - 12) : chain.start()]
        before = re.sub(r"(?:^|\n) ?[-*] $", "", before)  # a bullet is no sign
        sides = re.sub(_LABEL, "", chain[0]).split("=")
        sides = sides[bool(_BEFORE.search(before)) : len(sides) - bool(_AFTER.match(text, chain.end()))]
        words = re.findall(r"[a-z]+", chain[0] + "".join(text[chain.end() : chain.end() + 20].split(" ")[:2]))
        converts = len({word.removesuffix("s") for word in words if is_measure(word)}) > 1
        for left, right in pairwise(sides):
            first, second = _value(left), _value(right)
            if first is not None and second is not None and re.search(r"[\d)] ?[-+*/^]", left + "=" + right):
                holds = _agree(first, second, right) or _agree(second, first, left)
                worked, result = (left, second) if re.search(r"[\d)] ?[-+*/^]", left) else (right, first)
                # In 2 + 3 = 5 * 4 = 20, each sign means "gives".
                carried = len(sides) > 2 and _value(re.split(r"(?<=\d) ?[-+*/]", right)[0]) == first
                otherwise = None if converts else False  # a change of units may make it true
                yield Calculation(_numbers_in(worked), result, holds or carried or otherwise)


def _numbers_in(text: str) -> frozenset[Fraction]:
    ungrouped = re.sub(r"(?<=\d),(?=\d{3})", "", text)
    return frozenset(map(Fraction, re.findall(r"\d{1,30}(?:\.\d{1,30})?", ungrouped)))


def _value(side: str) -> Fraction | None:
    side = side.strip()
    surplus = side.count("(") - side.count(")")  # a remark in brackets may leave one unmatched
    side = side.removeprefix("(") if surplus > 0 else side.removesuffix(")") if surplus < 0 else side
    with suppress(TooLargeError):
        return exact_value(side)
    return None


def _agree(exact: Fraction, stated: Fraction, text: str) -> bool:
    """Tell whether a stated result is the exact one. A decimal may be rounded or cut short."""
    decimal = re.fullmatch(r" ?-?\d+\.(\d+)\)? ?", text)
    return abs(exact - stated) < Fraction(1, 10 ** len(decimal[1])) if decimal else exact == stated


def _spelling(answer: str) -> str:
    value = _number(answer)
    literal = r"\s*".join(map(re.escape, answer.split()))
    if value is None or value.denominator > 1 or abs(value) > 10**30:
        return literal
    return literal + "|" + f"{value.numerator:,}".replace(",", r"(?:,|,\\!|\{,\})?") + r"(?:\.0+)?"


def _leading_to(
    last: Sequence[Calculation], steps: Sequence[Calculation], given: frozenset[Fraction]
) -> list[Calculation]:
    """List the `last` calculations, and all those whose results they use, directly or not."""
    chain = list(last)
    for step in chain:  # which grows as it is read
        needed = step.operands - given
        chain += [other for other in steps if other.result in needed and other not in chain]
    return chain


def _is_grounded(
    step: Calculation, results: set[Fraction], stated: frozenset[Fraction], spelled: set[int]
) -> bool:
    """Tell whether the step starts from the problem's numbers or other results, and not from the answer."""
    given, earlier = stated | spelled, results - {step.result}
    circular = step.result in step.operands - given and not step.operands & earlier
    return not circular and (bool(step.operands & (given | earlier)) or len(stated) < 2)


def _results(text: str) -> set[Fraction]:
    """Find the numbers that the text arrives at, as in x = 5."""
    found = re.findall(_EQUALS + r"[\d.,]++(?! ?[-+*/x×] ?\d)", text)
    return {number for result in found for number in _numbers_in(result)}


def _number(answer: str) -> Fraction | None:
    with suppress(TooLargeError):
        return exact_value(split_unit(normalise(answer))[0])
    return None
