"""`tersely compare`."""

from pathlib import Path

from tersely.config.layers import given
from tersely.config.schema import Goal
from tersely.evaluation.comparison import Comparison
from tersely.evaluation.pairing import compare_stored
from tersely.evaluation.stored import StoredEvaluation
from tersely.progress import show_messages


def compare(
    before: str | Path, after: str | Path, *, cut: float | None = None, max_loss: float | None = None
) -> Comparison:
    """Judge two evaluations of the same problems against a goal.

    Evaluations that differ in their problems, grader or token limit raise `InputError`. If the golds are a
    model's own, both are judged against those of the first. The arguments that are not listed here are those
    of `shorten`.

    Args:
        before: The folder of the original model's evaluation.
        after: The folder of the changed model's evaluation.

    Example:
        >>> after = tersely.evaluate("runs/dler/model", "test.jsonl", "evals/after")
        >>> print(tersely.compare("evals/before", "evals/after", cut=50).reason)
    """
    show_messages()
    goal = Goal.parse(given(cut=cut, max_loss=max_loss))
    return compare_stored(StoredEvaluation(Path(before)), StoredEvaluation(Path(after)), goal)
