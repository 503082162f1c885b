"""Running a verifier: in its isolation or through its judge, with a watch on its failures."""

import logging
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import chain, islice

from tersely.chat.messages import PromptSettings
from tersely.chat.models import ChatModelSettings, Question, Reply
from tersely.core.errors import ServiceError
from tersely.core.values import Grade, Group, Problem
from tersely.verifiers import workers
from tersely.verifiers.judge import JudgeVerifier
from tersely.verifiers.verifier import Verifier

log = logging.getLogger(__name__)

Ask = Callable[[ChatModelSettings, Sequence[Question]], list[Reply]]
Case = tuple[str, Problem]  # a reply, and the problem that it answers

_FEWEST_FAILING_PROBLEMS = 3  # one odd row must not stop a run, however many samples it has
_LONGEST_REASON = 1000
_EMPTY = "The reply is empty."


class Grader:
    """Gives every reply a grade, whatever its verifier does. Any thread may call it.

    A judge needs `ask`, and is shown the system message and the instruction of the `prompt` settings.
    """

    def __init__(
        self, verifier: Verifier, ask: Ask | None = None, prompt: PromptSettings | None = None
    ) -> None:
        self.verifier = verifier
        self._ask = ask
        self._prompt = prompt or PromptSettings()
        self._verify = _isolated(verifier)
        self._turn = threading.Lock()
        self._failing: list[str] = []  # the problem of each failure since the last success
        self._warned = False

    @property
    def shares_the_device(self) -> bool:
        """Whether it runs a model here. That grades in large batches, and never while the policy samples."""
        return any(not model.url for model in self.verifier.chat_models())

    def grade(self, reply: str, problem: Problem) -> Grade:
        if problem.lacks_gold:
            answer = self.verifier.answer_in(reply, problem)
            return _storable(Grade("ungraded", answer) if answer else Grade("no_answer"))
        if isinstance(self.verifier, JudgeVerifier):
            return self._judge(self.verifier, [(reply, problem)])[0]
        return _storable(self._verify(reply, problem))

    def grade_all(self, cases: Sequence[Case], on_done: Callable[[], object] = lambda: None) -> list[Grade]:
        """Grade replies that are all at hand, side by side."""
        if isinstance(self.verifier, JudgeVerifier) and self.shares_the_device:
            return self._judge(self.verifier, cases)
        grades = []
        with ThreadPoolExecutor(self.verifier.concurrency, "tersely-grading") as pool:
            for grade in pool.map(lambda case: self.grade(*case), cases):
                grades.append(grade)
                on_done()
        return grades

    def watch(self, group: Group) -> None:
        """Raise `ServiceError` once the verifier has failed too many times in a row."""
        graded = [rollout.grade for rollout in group.rollouts if not rollout.cut_off]
        with self._turn:
            for grade in graded:
                if grade.failed:
                    self._fail(grade, group.problem)
                elif grade.status not in (
                    "no_answer",
                    "ungraded",
                ):  # which a verifier may give without being tried
                    self._failing.clear()

    def _fail(self, grade: Grade, problem: Problem) -> None:
        self._failing.append(problem.id)
        name, cause = self.verifier.name, f"On problem {problem.id}: {grade.reason or grade.status + '.'}"
        if (
            len(self._failing) >= self.verifier.max_failures
            and len({*self._failing}) >= _FEWEST_FAILING_PROBLEMS
        ):
            count, self._failing = len(self._failing), []
            raise ServiceError(
                f"The verifier '{name}' failed on {count} replies in a row. {cause} Fix it, or raise "
                "verifier.timeout or verifier.max_failures. What was finished is saved: go on with --resume."
            )
        if grade.status == "error" and grade.reason and not self._warned:
            self._warned = True
            log.warning(f"The verifier '{name}' failed on a reply, which earns nothing. {cause}")

    def _judge(self, judge: JudgeVerifier, cases: Sequence[Case]) -> list[Grade]:
        assert self._ask
        asked = {
            index: judge.questions(reply, replace(problem, messages=self._prompt.apply(problem.messages)))
            for index, (reply, problem) in enumerate(cases)
            if reply.strip() and not problem.lacks_gold
        }
        reviews = iter(self._ask(judge.chat_models()[0], [*chain.from_iterable(asked.values())]))

        def graded(index: int, reply: str, problem: Problem) -> Grade:
            if index in asked:
                return _storable(judge.verdict(reply, [*islice(reviews, len(asked[index]))]))
            return self.grade(reply, problem) if reply.strip() else Grade("no_answer", reason=_EMPTY)

        return [graded(index, *case) for index, case in enumerate(cases)]


def _isolated(verifier: Verifier) -> Callable[[str, Problem], Grade]:
    if verifier.isolation == "none" or isinstance(verifier, JudgeVerifier):
        return partial(workers.verify_here, verifier)
    if verifier.isolation == "process":
        try:
            return workers.worker_pool(verifier).verify
        except workers.WorkerError as error:
            log.warning(
                f"The verifier '{verifier.name}' cannot go to a process of its own ({error}), so it runs "
                "on threads here, where a crash ends the job. To isolate it, put it in a file and name it as "
                "FILE.py:FUNCTION."
            )
    return partial(workers.verify_on_thread, verifier)


def _storable(grade: Grade) -> Grade:
    """Make a grade's texts safe for a log and a terminal. They may quote what a model's code printed."""
    reason = "".join(c if c.isprintable() or c == "\n" else " " for c in str(grade.reason)[:_LONGEST_REASON])
    answer = None if grade.answer is None else str(grade.answer).encode(errors="replace").decode()
    return replace(grade, answer=answer, reason=reason)
