"""`tersely conformance`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tersely.config.layers import nest
from tersely.errors import InputError, ServiceError
from tersely.mining.alignment import Move, align
from tersely.mining.conformance import MOST_ACTIVITIES, bounded, compare_traces
from tersely.mining.labeller import Labelling
from tersely.mining.tree import Trace, Tree
from tersely.problems.cells import unpack
from tersely.problems.records import read_fields
from tersely.workflows.asking import Asker


@dataclass(frozen=True)
class Conformance:
    """How the `teacher` trace replays on the `tree` mined from the `student` trace."""

    student: tuple[str, ...]
    teacher: tuple[str, ...]
    tree: Tree
    deviations: int
    fitness: float
    precision: float
    overlap: float
    score: float
    shortened: bool

    def alignment(self) -> list[Move]:
        return align(self.tree, bounded(self.teacher))


def conformance(
    student: str | Sequence[str],
    teacher: str | Sequence[str],
    *,
    guarded: bool = False,
    settings: Mapping[str, Any] | None = None,
) -> Conformance:
    """PM4GRPO's score for one response. Each side is a text, or a list of activities.

    `settings` takes `labeller`, `activities` and `tags`, as the reward does.
    """
    return _score_pairs([("The pair", student, teacher)], guarded, settings)[0]


def conformance_of_file(file: str | Path, *, guarded: bool, settings: Mapping[str, Any]) -> list[Conformance]:
    rows = read_fields(file, ("student", "teacher"))
    pairs = [(f"'{file}', line {line}", unpack(one), unpack(other)) for line, (one, other) in rows]
    return _score_pairs(pairs, guarded, settings)


def _score_pairs(
    pairs: Sequence[tuple[str, Any, Any]], guarded: bool, settings: Mapping[str, Any] | None
) -> list[Conformance]:
    labelling = Labelling.parse(nest(settings or {}))
    texts = [side for _, *sides in pairs for side in sides if isinstance(side, str)]
    traces = dict(zip(texts, labelling.traces(texts, Asker()), strict=True))

    def trace(where: str, side: Any) -> Trace:
        if isinstance(side, str):
            if (labels := traces[side]) is None:
                raise ServiceError(f"{where}: the labeller gave no valid reply. Run again, or try another.")
            return labels
        if not isinstance(side, list | tuple) or not all(isinstance(activity, str) for activity in side):
            raise InputError(f"{where}: {side!r:.40} is no trace. Give a text, or a list of activity names.")
        if len(set(side)) > MOST_ACTIVITIES:
            raise InputError(
                f"{where}: a trace has over {MOST_ACTIVITIES} activities. Give lines as one text."
            )
        return side

    results = []
    for where, *sides in pairs:
        student, teacher = (tuple(trace(where, side)) for side in sides)
        scores = compare_traces(student, teacher)
        results.append(Conformance(student, teacher, score=scores.score(guarded=guarded), **vars(scores)))
    return results
