"""`tersely conformance`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tersely.algorithms.process_mining.alignment import Move, align
from tersely.algorithms.process_mining.conformance import MOST_ACTIVITIES, bounded, compare_traces
from tersely.algorithms.process_mining.labeller import Labelling
from tersely.algorithms.process_mining.tree import Trace, Tree
from tersely.config.layers import nest
from tersely.core.errors import InputError, ServiceError
from tersely.core.rows import unpack
from tersely.data.formats.files import read_fields
from tersely.rollout.chat_client import ChatClient


@dataclass(frozen=True)
class Conformance:
    """How the teacher's trace replays on the process tree that was mined from the student's.

    Attributes:
        student: The student's activities, in order.
        teacher: The teacher's activities, in order.
        tree: The process tree of the student's trace.
        deviations: The fewest insertions and deletions that make the teacher's trace a run of the tree.
        fitness: How well the tree replays the teacher's trace, from 0 to 1.
        precision: The share of the steps that the tree allows which the teacher takes.
        overlap: Twice the traces' longest common subsequence, over their summed lengths.
        score: The harmonic mean of fitness and precision, or when guarded of fitness and overlap.
        shortened: Whether a trace was too long, and lost its middle.
    """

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
        """List the moves that replay the teacher's trace on the tree."""
        return align(self.tree, bounded(self.teacher))


def conformance(
    student: str | Sequence[str],
    teacher: str | Sequence[str],
    *,
    guarded: bool = False,
    settings: Mapping[str, Any] | None = None,
) -> Conformance:
    """Compute PM4GRPO's conformance score of one response against its teacher's.

    Args:
        student: The response, as a text or as a list of activities.
        teacher: The teacher's solution, as a text or as a list of activities.
        guarded: Use the score that padding cannot raise.
        settings: The labelling options of the conformance reward: labeller, activities and tags.

    Example:
        >>> tersely.conformance(["plan", "compute", "check"], ["plan", "compute", "check"]).score
        1.0
    """
    return _score_pairs([("The pair", student, teacher)], guarded, settings)[0]


def conformance_of_file(
    file: Path, *, guarded: bool = False, settings: Mapping[str, Any] | None = None
) -> list[Conformance]:
    """Score how students' reasoning conforms to teachers', and print a JSON line for each row.

    The arguments that are not listed here are those of `conformance`.

    Args:
        file: A JSONL file whose rows have a student and a teacher.
    """
    rows = read_fields(file, ("student", "teacher"))
    pairs = [(f"'{file}', line {row.line}", unpack(one), unpack(other)) for row, (one, other) in rows]
    return _score_pairs(pairs, guarded, settings)


def _score_pairs(
    pairs: Sequence[tuple[str, Any, Any]], guarded: bool, settings: Mapping[str, Any] | None
) -> list[Conformance]:
    labelling = Labelling.parse(nest(settings or {}))
    texts = [side for _, *sides in pairs for side in sides if isinstance(side, str)]
    traces = dict(zip(texts, labelling.traces(texts, ChatClient()), strict=True))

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
