"""`tersely compare`."""

from pathlib import Path

from tersely.config.layers import given
from tersely.config.schema import Goal
from tersely.evaluation.comparison import Comparison
from tersely.evaluation.stored import StoredEvaluation, compare_stored
from tersely.runs.progress import show_messages


def compare(
    before: str | Path, after: str | Path, *, cut: float | None = None, max_loss: float | None = None
) -> Comparison:
    """Judge two evaluations' folders against a goal: `cut` percent (70) and `max_loss` points (1).

    Evaluations that differ in their problems, grader or token limit raise `InputError`.
    """
    show_messages()
    goal = Goal.parse(given(cut=cut, max_loss=max_loss))
    return compare_stored(StoredEvaluation(Path(before)), StoredEvaluation(Path(after)), goal)
