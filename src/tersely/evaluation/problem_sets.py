"""Reading a set of problems for a config's verifier, without the rows that fail their own reference."""

import hashlib
import logging
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tersely.config.schema import EvalConfig
from tersely.core.errors import InputError, first_few
from tersely.core.progress import progress_bar
from tersely.core.values import Grade, Problem, left_out, measure_of
from tersely.data.loading import Reading, read_problems
from tersely.data.sources.lookup import Purpose, Sources
from tersely.rollout.chat_client import ChatClient
from tersely.rollout.grader import Grader

log = logging.getLogger(__name__)

Failing = Mapping[str, str]  # why each problem fails its own reference, by its digest


@dataclass(frozen=True)
class ProblemSet:
    """The usable problems of a source, what a verdict says of the others, and those that fail themselves."""

    problems: list[Problem]
    left_out: list[dict[str, Any]]
    failing: Failing


def open_grader(config: EvalConfig) -> Grader:
    return Grader(config.verifier, ChatClient(config.hardware, config.sampler), config.prompt)


def load_set(
    source: Sources | None,
    config: EvalConfig,
    purpose: Purpose,
    *,
    graded: bool = True,
    golds_optional: bool = False,
    known: Failing | None = None,
    most: int | None = None,
) -> ProblemSet:
    """Read a source, and warn of the rows that are left out. Only the first `most` problems are needed.

    With `golds_optional`, data that has no golds is read as prompts alone.

    A resume gives the failures that are `known`, so that a test near its time limit cannot change the data.
    """
    if source is None:
        return ProblemSet([], [], {})
    gold = config.gold_source(optional=golds_optional)
    reading = read_problems(
        source,
        config.columns,
        purpose=purpose,
        graded=graded,
        verifier=config.verifier,
        gold=gold,
        encoding=config.encoding,
    )
    failing = drop_failing(reading, config, known, most) if graded else {}
    reading.warn()
    lines = [f"{row.file}:{row.line}" for row in reading.rejected]
    return ProblemSet(reading.problems, left_out("the data", "the row is unusable", lines), failing)


def drop_failing(
    reading: Reading, config: EvalConfig, known: Failing | None = None, most: int | None = None
) -> Failing:
    """Run each row's own gold or solution through the verifier, and reject the rows that it cannot pass."""
    verifier = config.verifier
    verifier.check_ready()
    if known is not None:
        failing = dict(known)
    else:
        failing = {_digest(p): why for p in reading.problems if (why := verifier.why_ungradable(p))}
    tried, remarks = 0, defaultdict[str, list[str]](list)
    untried = known is None and any(verifier.reference_reply(problem) for problem in reading.problems)
    while untried and (batch := reading.problems[tried : most and most + len(failing)]):
        for problem, grade in _grade_references(batch, open_grader(config)):
            if not grade.correct:
                failing[_digest(problem)] = f"its own answer does not pass. {grade.reason}".rstrip(". ")
            elif grade.reason:
                remarks[grade.reason].append(problem.id)
        tried += len(batch)
    reading.doubts += [
        f"{remark} That is so in {len(ids):,} rows: {first_few(ids)}." for remark, ids in remarks.items()
    ]
    reading.reject(
        {p.id: failing[key] for p in reading.problems if failing and (key := _digest(p)) in failing}
    )
    if not reading.problems:
        raise InputError(
            f"No row passes the verifier '{verifier.name}' ({reading.rejected[0]}). Fix the rows."
        )
    return failing


def _grade_references(problems: Sequence[Problem], grader: Grader) -> list[tuple[Problem, Grade]]:
    replies = [(grader.verifier.reference_reply(problem), problem) for problem in problems]
    cases = [
        (grader.verifier.reply_in(r, opens_thinking=False) or "", problem) for r, problem in replies if r
    ]
    log.info(f"Checking that {len(cases):,} rows pass with their own gold or solution.")
    with progress_bar("Checking", len(cases)) as advance:
        grades = grader.grade_all(cases, advance)
    return [(problem, grade) for (_, problem), grade in zip(cases, grades, strict=True)]


def _digest(problem: Problem) -> str:
    return hashlib.sha256(
        repr((problem.question, problem.gold, problem.solution, problem.context)).encode()
    ).hexdigest()[:16]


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
