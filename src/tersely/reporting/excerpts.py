"""The responses that a report shows. They are taken by rank or in order, and never for their looks."""

import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

from tersely.algorithms.process_mining.alignment import Move, align
from tersely.algorithms.process_mining.conformance import bounded, compare_traces
from tersely.evaluation.stored import Row, StoredEvaluation
from tersely.verdict.slices import name_of, worst_keys

_EACH_KIND = 2
_WORST = 5
_LOGGED = 4
_OUTCOMES = (True, True), (False, True), (True, False), (False, False)  # before and after
_KINDS = {
    "accuracy": ("Right both times", "Now right", "Now wrong", "Wrong both times"),
    "agreement": ("Agrees both times", "Now agrees", "Now differs", "Differs both times"),
}


@dataclass(frozen=True)
class Change:
    """One way in which `count` problems changed, judged by their first samples, with some examples."""

    kind: str
    count: int
    pairs: list[tuple[Row, Row]]


@dataclass
class Logged:
    refinements: list[Row] = field(default_factory=list)
    alignments: list[tuple[Row, list[Move]]] = field(default_factory=list)


def changes(before: StoredEvaluation, after: StoredEvaluation) -> list[Change]:
    kinds = dict(zip(_OUTCOMES, _KINDS[before.result.measure], strict=True))
    was_right = {key: rows[0]["correct"] for key, rows in before.keyed_groups()}
    counts: Counter[str] = Counter()
    shown = {}
    for key, (row, *_) in after.keyed_groups():
        counts[kind := kinds[was_right[key], row["correct"]]] += 1
        if counts[kind] <= _EACH_KIND:
            shown[key] = kind, row
    earlier = {key: rows[0] for key, rows in before.keyed_groups() if key in shown}
    return [
        Change(kind, counts[kind], [(earlier[key], row) for key, (own, row) in shown.items() if own == kind])
        for kind in kinds.values()
        if counts[kind]
    ]


def regressions(
    before: StoredEvaluation, after: StoredEvaluation
) -> list[tuple[str, float, float, Row, Row]]:
    """List the problems that fell most: each one's name and solve rates, a right response and a wrong."""
    keys = worst_keys(before, after, _WORST)
    right, wrong = (
        {
            key: next(row for row in rows if row["correct"] == wanted)
            for key, rows in side.keyed_groups()
            if key in keys
        }
        for side, wanted in ((before, True), (after, False))
    )
    return [
        (name_of(right[key]), before.solve_rates[key], after.solve_rates[key], right[key], wrong[key])
        for key in keys
    ]


def first_responses(evaluation: StoredEvaluation) -> list[Row]:
    return [rows[0] for rows in islice(evaluation.groups(), _LOGGED)]


def logged(rollouts: Path) -> Logged:
    """Read critiques and alignments from the latest steps that have any, one a step."""
    refined: dict[int, Row] = {}
    traced: dict[int, Row] = {}
    for row in _rows_with(rollouts, b'"critique": ', b'"teacher_trace": '):
        for found, present in (
            (refined, row.get("critique")),
            (traced, row.get("trace") and row.get("teacher_trace")),
        ):
            if present:
                found.setdefault(row["step"], row)
                if len(found) > _LOGGED:
                    del found[min(found)]
    return Logged(list(refined.values()), [(row, _alignment(row)) for row in traced.values()])


def _alignment(row: Row) -> list[Move]:
    teacher = tuple(row["teacher_trace"])
    return align(compare_traces(tuple(row["trace"]), teacher).tree, bounded(teacher))


def _rows_with(path: Path, *marks: bytes) -> Iterator[Row]:
    """Parse only the lines that hold a mark, since the log may hold gigabytes."""
    if path.exists():
        with path.open("rb") as lines:
            yield from (
                json.loads(line) for line in lines if line.endswith(b"\n") and any(m in line for m in marks)
            )
