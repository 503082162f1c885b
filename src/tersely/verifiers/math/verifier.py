"""Grading a maths response against its gold."""

import re
from dataclasses import dataclass
from time import thread_time

from tersely.models import thinking
from tersely.types import ExtractMode, Grade, Problem, Status
from tersely.verifiers.math.equivalence import equivalent, letter_of
from tersely.verifiers.math.extraction import bare_choice, extract_answer
from tersely.verifiers.math.symbolic import SymbolicError, SymbolicPool
from tersely.verifiers.verifier import Verifier

_SECONDS = 0.8
_LAST_CHARACTERS = 20_000  # of a reply; an answer that lies further back is no conclusion

_workers = SymbolicPool()


@dataclass(frozen=True)
class MathVerifier(Verifier):
    """Extracts one final answer from the reply, and compares it with the gold by meaning.

    A choice may be given by its letter or its text, and a number may be off by the problem's tolerance.
    """

    extract: ExtractMode = "committed"

    def grade(self, response: str, problem: Problem, *, opens_thinking: bool = False) -> Grade:
        reply = thinking.reply(response, opened=opens_thinking)
        if self.extract == "last-number" and reply is not None and not reply.strip():
            reply = response.rpartition(thinking.CLOSE)[0]  # a model with no format may answer in there
        answer = None if reply is None else extract_answer(reply[-_LAST_CHARACTERS:], self.extract)
        if answer is None and re.fullmatch("[A-J]", problem.gold):
            answer = bare_choice(reply or "")
        if answer is None:
            return Grade("no_answer")
        answer = letter_of(answer, problem.choices) or answer
        return Grade(_compare(problem.gold, answer, problem.tolerance), answer)

    def same_answer(self, first: str, second: str) -> bool:
        return _compare(first, second) == "correct"


def _compare(gold: str, answer: str, tolerance: float = 0.0) -> Status:
    """Compare within a time limit. Only work counts towards it, so a busy pool causes no time-out."""
    deadline = thread_time() + _SECONDS

    def seconds_left() -> float:
        if (left := deadline - thread_time()) <= 0:
            raise TimeoutError
        return left

    def symbolic(gold: str, answer: str) -> bool:
        nonlocal deadline
        verdict, spent = _workers.ask(gold, answer, seconds_left())
        deadline -= spent
        return verdict

    try:
        return "correct" if equivalent(gold, answer, symbolic, tolerance, seconds_left) else "wrong"
    except TimeoutError:
        return "timeout"
    except SymbolicError:
        return "error"
