"""Telling a refinement that works the answer out from one that copies it from the critique."""

import re
from collections.abc import Sequence
from contextlib import suppress
from fractions import Fraction
from typing import Literal

from tersely.algorithms.critique.calculations import Calculation, calculations, numbers_in
from tersely.types import Problem
from tersely.verifiers.math.arithmetic import TooLargeError, exact_value
from tersely.verifiers.math.latex import normalise
from tersely.verifiers.math.units import split_unit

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
_OPERATION = re.compile(r"[\w)}] ?[-+*/^] ?[\w(\\]|\\(?!boxed|text)[a-z]{3,}|\w\(")
_STATES_ANSWER = re.compile(r"\b(?:the|final|right|correct|answer|is|so|therefore|thus|boxed|solution)\b")
_WORDS_FOR_A_NUMBER, _WORDS_FOR_THE_REST = 30, 8


def find_mention(text: str, problem: Problem) -> Leak | None:
    """Tell whether a refinement speaks of its critique, in words that are not the problem's own."""
    own = f"{problem.question}\n{problem.gold}".casefold()
    return "mentions_critique" if any(m[0].casefold() not in own for m in _MENTION.finditer(text)) else None


def find_leak(text: str, problem: Problem, answer: str | None) -> Leak | None:
    """Return the first reason to keep a refinement out of training, if there is one."""
    if mention := find_mention(text, problem):
        return mention
    question = problem.question.casefold()
    found = list(calculations(text))
    # Long thinking tries things and takes them back, so there only a step that ends at the answer counts.
    value = _number(answer)
    binding = [step for step in found if step.result == value] if "</think>" in text else found
    if any(step.holds is False for step in binding):
        return "false_arithmetic"
    reaching = [step for step in found if step.result == value]
    if reaching:
        return None if any(_is_grounded(step, found, problem) for step in reaching) else "no_working"
    # Working that cannot be checked passes if it ends in the answer, or if there is enough of it.
    ends_in_answer = any(_equates(sentence, value) for sentence in re.split(r"\.\s|\n", text))
    needed = _WORDS_FOR_THE_REST if value is None else _WORDS_FOR_A_NUMBER
    return None if ends_in_answer or _own_words(text, question) >= needed else "no_working"


def _equates(sentence: str, value: Fraction | None) -> bool:
    results = [side[:24] for side in sentence.split("=")[1:]]
    if value is not None and value.denominator == 1:
        results = [result for result in results if abs(value) in numbers_in(result)]
    return bool(results and _OPERATION.search(sentence))


def _is_grounded(step: Calculation, steps: Sequence[Calculation], problem: Problem) -> bool:
    """Tell whether the step starts from the problem's numbers or other results, and not from the answer."""
    given = numbers_in(problem.question)
    earlier = {other.result for other in steps if other.result != step.result}
    circular = step.result in step.operands - given and not step.operands & earlier
    return not circular and (bool(step.operands & (given | earlier)) or len(given) < 2)


def _own_words(text: str, question: str) -> int:
    """Count the words of the distinct sentences that do not just restate the problem or the answer."""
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
