"""Grading a response against its gold."""

from tersely.grading import thinking
from tersely.grading.equivalence import equivalent, letter_of
from tersely.grading.extraction import extract_answer
from tersely.grading.symbolic import SymbolicError, SymbolicWorker
from tersely.types import ExtractMode, Grade, Problem, Status

_SYMBOLIC_SECONDS = 2.0

_worker = SymbolicWorker()


def grade(
    response: str, gold: str, *, extract: ExtractMode = "committed", opens_thinking: bool = False
) -> Grade:
    """Grade a finished response. `opens_thinking` says that the prompt ended with an open think tag."""
    return grade_problem(response, Problem("", (), gold), extract, opens_thinking=opens_thinking)


def grade_problem(
    response: str, problem: Problem, extract: ExtractMode, *, opens_thinking: bool = False
) -> Grade:
    """As `grade`, but a choice may also be given by its text, and the problem's tolerance applies."""
    reply = thinking.reply(response, opened=opens_thinking)
    answer = None if reply is None else extract_answer(reply, extract)
    if answer is None:
        return Grade("no_answer")
    answer = letter_of(answer, problem.choices) or answer
    return Grade(_compare(problem.gold, answer, problem.tolerance), answer)


def same_answer(first: str, second: str) -> bool:
    return _compare(first, second) == "correct"


def _compare(gold: str, answer: str, tolerance: float = 0.0) -> Status:
    seconds_left = _SYMBOLIC_SECONDS

    def symbolic(gold: str, answer: str) -> bool:
        nonlocal seconds_left
        verdict, spent = _worker.ask(gold, answer, seconds_left)
        seconds_left -= spent
        return verdict

    try:
        return "correct" if equivalent(gold, answer, symbolic, tolerance) else "wrong"
    except TimeoutError:
        return "timeout"
    except SymbolicError:
        return "error"
