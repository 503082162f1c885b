"""Reading a set of problems for a config's verifier, without the rows that fail their own reference."""

import hashlib
import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tersely.config.schema import EvalConfig
from tersely.data.loading import Reading, read_problems
from tersely.data.sources.lookup import Purpose, Sources
from tersely.errors import InputError, first_few
from tersely.progress import progress_bar
from tersely.rollout.asker import Asker
from tersely.rollout.grader import Grader
from tersely.types import Grade, Problem, left_out

log = logging.getLogger(__name__)

Failing = Mapping[str, str]  # why each problem fails its own reference, by its digest


@dataclass(frozen=True)
class ProblemSet:
    """The usable problems of a source, what a verdict says of the others, and those that fail themselves."""

    problems: list[Problem]
    left_out: list[dict[str, Any]]
    failing: Failing


def open_grader(config: EvalConfig) -> Grader:
    return Grader(config.verifier, Asker(config.hardware, config.sampler), config.prompt)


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
