"""Grading a response against its gold."""

import re
from time import monotonic

from tersely.grading import thinking
from tersely.grading.equivalence import equivalent, letter_of
from tersely.grading.extraction import bare_choice, extract_answer
from tersely.grading.symbolic import SymbolicError, SymbolicWorker
from tersely.types import ExtractMode, Grade, Problem, Status

_SECONDS = 0.8
_LAST_CHARACTERS = 20_000  # of a reply; an answer that lies further back is no conclusion

_worker = SymbolicWorker()


def grade(
    response: str, gold: str, *, extract: ExtractMode = "committed", opens_thinking: bool = False
) -> Grade:
    """Grade a finished response. `opens_thinking` says that the prompt ended with an open think tag."""
    return grade_problem(response, Problem("", (), gold), extract, opens_thinking=opens_thinking)


def grade_problem(
    response: str,
    problem: Problem,
    extract: ExtractMode,
    *,
    opens_thinking: bool = False,
    finished: bool = True,
) -> Grade:
    """As `grade`, but a choice may also be given by its text, and the problem's tolerance applies."""
    if not finished:
        return Grade("cut_off")
    reply = thinking.reply(response, opened=opens_thinking)
    if extract == "last-number" and reply is not None and not reply.strip():
        reply = response.rpartition(thinking.CLOSE)[0]  # a model with no format may answer in its thinking
    answer = None if reply is None else extract_answer(reply[-_LAST_CHARACTERS:], extract)
    if answer is None and re.fullmatch("[A-J]", problem.gold):
        answer = bare_choice(reply or "")
    if answer is None:
        return Grade("no_answer")
    answer = letter_of(answer, problem.choices) or answer
    return Grade(_compare(problem.gold, answer, problem.tolerance), answer)


def same_answer(first: str, second: str) -> bool:
    return _compare(first, second) == "correct"


def _compare(gold: str, answer: str, tolerance: float = 0.0) -> Status:
    deadline = monotonic() + _SECONDS

    def seconds_left() -> float:
        if (left := deadline - monotonic()) <= 0:
            raise TimeoutError
        return left

    def symbolic(gold: str, answer: str) -> bool:
        nonlocal deadline
        left = seconds_left()
        verdict, spent = _worker.ask(gold, answer, left)
        deadline = monotonic() + left - spent  # waiting for the worker's start, or for a turn, is not charged
        return verdict

    try:
        return "correct" if equivalent(gold, answer, symbolic, tolerance, seconds_left) else "wrong"
    except TimeoutError:
        return "timeout"
    except SymbolicError:
        return "error"
