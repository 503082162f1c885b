"""The responses that a report shows. They are taken by rank or in order, and never for their looks."""

from collections import Counter
from dataclasses import dataclass, field
from itertools import islice
from operator import itemgetter
from typing import Any

from tersely.algorithms.process_mining.alignment import Move, align
from tersely.algorithms.process_mining.conformance import bounded, compare_traces
from tersely.evaluation.stored import StoredEvaluation
from tersely.storage.files import read_lines
from tersely.storage.records import ResponseRow
from tersely.storage.run_folder import ROLLOUTS, RunFolder
from tersely.verdict.slices import name_of, worst_keys

LogRow = dict[str, Any]  # of rollouts.jsonl, to which parts add their own fields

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
    pairs: list[tuple[ResponseRow, ResponseRow]]


@dataclass
class Logged:
    refinements: list[LogRow] = field(default_factory=list)
    alignments: list[tuple[LogRow, list[Move]]] = field(default_factory=list)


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
) -> list[tuple[str, float, float, ResponseRow, ResponseRow]]:
    """List the problems that fell most: each one's name and solve rates, a right response and a wrong."""
    keys = worst_keys(before, after, _WORST)
    right = {key: max(rows, key=itemgetter("correct")) for key, rows in before.keyed_groups() if key in keys}
    wrong = {key: min(rows, key=itemgetter("correct")) for key, rows in after.keyed_groups() if key in keys}
    return [
        (name_of(right[k]), before.solve_rates[k], after.solve_rates[k], right[k], wrong[k]) for k in keys
    ]


def first_responses(evaluation: StoredEvaluation) -> list[ResponseRow]:
    return [rows[0] for rows in islice(evaluation.groups(), _LOGGED)]


def logged(run: RunFolder) -> Logged:
    """Read critiques and alignments from the latest steps that have any, one a step."""
    refined: dict[int, LogRow] = {}
    traced: dict[int, LogRow] = {}
    for row in read_lines(run.path / ROLLOUTS, b'"critique": ', b'"teacher_trace": '):
        has_traces = row.get("trace") and row.get("teacher_trace")
        for found, present in ((refined, row.get("critique")), (traced, has_traces)):
            if present:
                found.setdefault(row["step"], row)
                if len(found) > _LOGGED:
                    del found[min(found)]
    return Logged(list(refined.values()), [(row, _alignment(row)) for row in traced.values()])


def _alignment(row: LogRow) -> list[Move]:
    teacher = tuple(row["teacher_trace"])
    return align(compare_traces(tuple(row["trace"]), teacher).tree, bounded(teacher))
