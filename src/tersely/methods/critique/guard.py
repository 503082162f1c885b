"""Telling a refinement that works the answer out from one that copies it from the critique."""

import re
from contextlib import suppress
from fractions import Fraction
from typing import Literal

from tersely.grading.arithmetic import TooLargeError, exact_value
from tersely.grading.latex import normalise
from tersely.grading.units import split_unit
from tersely.methods.critique.calculations import calculations, numbers_in
from tersely.types import Problem

Leak = Literal["mentions_critique", "false_arithmetic", "no_working"]

_WORK = r"(?:solution|attempt|answer|response|reasoning|calculation|approach|working)"
_MENTION = re.compile(
    rf"""\b(?: critiques? | feedback | ground[ -]truth | reviewer | verdict | apologi[sz]e | sorry
         | (?:earlier|previous|prior|original|initial|given|provided|your|corrected|revised)\ {_WORK}s?
         | {_WORK}\ (?:given|provided|above\ (?:is|was)\ (?:incorrect|wrong))
         | (?:this|the)\ solution\ (?:is|was)\ (?:incorrect|wrong)
         | (?:told|says?|states?)\ (?:us\ )?(?:that\ )?the\ (?:right\ |correct\ )?answer
         | (?:as\ if\ )for\ the\ first\ time | solve\ (?:it|the\ problem)\ again | as\ (?:you\ )?pointed\ out
       )\b""",
    re.IGNORECASE | re.VERBOSE,
)
_ALGEBRA = re.compile(
    r"(?<![A-Za-z\\'])[b-zA-Z](?![A-Za-z]) ?[=^<>]|\\(?!boxed|text|times|div|cdot|frac)[a-z]{2,}|%"
)
_FORMULA = re.compile(r"[\w)}] ?[-+*/^] ?[\w(\\{].{0,80}=|=.{0,80}[\w)}] ?[-+*/^] ?[\w(\\{]")
_STATES_ANSWER = re.compile(r"\b(?:the|final|right|correct|answer|is|so|therefore|thus|boxed|solution)\b")
_WORDS_FOR_A_NUMBER, _WORDS_FOR_THE_REST = 40, 8


def find_leak(text: str, problem: Problem, answer: str | None) -> Leak | None:
    """The first reason to keep a refinement out of training, if there is one."""
    question = problem.question.casefold()
    if any(mention[0].casefold() not in question for mention in _MENTION.finditer(text)):
        return "mentions_critique"
    found = list(calculations(text))
    # Long thinking tries things and takes them back, so there only a step that ends at the answer counts.
    value = _number(answer)
    binding = [step for step in found if step.result == value] if "</think>" in text else found
    if any(step.holds is False for step in binding):
        return "false_arithmetic"
    if value is not None and found and not _ALGEBRA.search(text):
        given = numbers_in(problem.question)
        known = given | {step.result for step in found if step.operands & given}
        derived = any(
            step.result == value
            and (value not in step.operands or value in given)
            and (step.operands & known or len(given) < 2)
            for step in found
        )
        return (
            None
            if derived or (value not in {step.result for step in found} and _is_long(text))
            else "no_working"
        )
    needed = _WORDS_FOR_THE_REST if value is None else _WORDS_FOR_A_NUMBER
    worked = (
        found or (_ALGEBRA.search(text) and _FORMULA.search(text)) or _own_words(text, question) >= needed
    )
    return None if worked else "no_working"


def _is_long(text: str) -> bool:
    """Long enough to reach its answer by more than arithmetic, such as by counting cases."""
    return len(text.split()) >= 5 * _WORDS_FOR_A_NUMBER


def _own_words(text: str, question: str) -> int:
    """The words of the distinct sentences that do not just restate the problem or the answer."""
    asked = set(re.findall(r"\w+", question))
    sentences = {
        tuple(re.findall(r"\w+", _STATES_ANSWER.sub("", part)))
        for part in re.split(r"[.?!\n]", text.casefold())
    }
    return sum(len(words) for words in sentences if sum(word in asked for word in words) < 0.7 * len(words))


def _number(answer: str | None) -> Fraction | None:
    with suppress(TooLargeError):
        return None if answer is None else exact_value(split_unit(normalise(answer))[0])
    return None
