"""The part of `tersely check` that looks at the data's own answers."""

import re
import unicodedata
from collections.abc import Iterator, Sequence

from tersely.config.schema import EvalConfig
from tersely.errors import first_few
from tersely.evaluation.problem_sets import open_grader
from tersely.types import Problem, measure_of


def try_own_answers(config: EvalConfig, problems: Sequence[Problem]) -> Iterator[str]:
    """Warn if a judge or the user's verifier fails the data's solutions or golds, or crashes on them.

    No row is left out for it, since only the user knows whether a gold is meant to be a whole reply.
    """
    verifier = config.verifier
    if not (verifier.source or verifier.chat_models()) or measure_of(problems) == "agreement":
        return
    answers = [(problem.solution or problem.gold, problem) for problem in problems]
    cases = [
        (verifier.reply_in(text, opens_thinking=False) or "", problem) for text, problem in answers if text
    ]
    known = bool(cases)
    cases = cases or [("I do not know.", problem) for problem in problems]
    graded = list(zip(cases, open_grader(config).grade_all(cases), strict=True))
    if failed := [(problem.id, grade.reason) for (_, problem), grade in graded if grade.failed]:
        line, reason = failed[0]
        yield f"The verifier gave no verdict on {len(failed)} of {len(cases)} rows. On line {line}: {reason}"
    if known and (
        wrong := [problem.id for (_, problem), grade in graded if not (grade.correct or grade.failed)]
    ):
        yield (
            f"The verifier rejects the row's own solution or gold in {len(wrong)} of {len(cases)} rows "
            f"(lines {first_few(wrong)}). If those are meant to be right replies, fix them or the verifier."
        )
    if not known and (lax := [problem.id for (_, problem), grade in graded if grade.correct]):
        yield f"The verifier accepts 'I do not know.' on lines {first_few(lax)}, and training may learn that."


def odd_labels(config: EvalConfig, problems: Sequence[Problem]) -> Iterator[str]:
    """Warn of labels that were probably typed in two ways, since `exact` takes only one for each row."""
    first: dict[str, Problem] = {}
    for problem in problems if config.verifier.name == "exact" else ():
        plain = re.sub(r"[\s_-]+", " ", unicodedata.normalize("NFKC", problem.gold).casefold()).rstrip(".!")
        other = first.setdefault(plain, problem)
        if not config.verifier.same_answer(other.gold, problem.gold):
            yield (
                f"The golds {other.gold!r} (line {other.id}) and {problem.gold!r} (line {problem.id}) "
                "count as different answers. If they are one, spell them alike."
            )
            return
