"""`tersely compare`."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from tersely.config.layers import given
from tersely.config.schema import Goal
from tersely.errors import InputError
from tersely.evaluation.comparison import Comparison
from tersely.evaluation.verdict.doubts import differences
from tersely.evaluation.verdict.runs import Tested, short_names, tabulate
from tersely.progress import show_messages

log = logging.getLogger(__name__)


def compare(
    before: str | Path,
    after: str | Path | None = None,
    *more: str | Path,
    cut: float | None = None,
    max_loss: float | None = None,
    slices: Sequence[str] = (),
    worst: int = 0,
) -> Comparison:
    """Judge evaluations or runs on the same problems against a goal.

    The baseline is the first folder, or if that is a run, its original. The verdict is on the last folder,
    and by that run's own goal unless you give one. Evaluations that differ in their problems, grader or token
    limit raise `InputError`. If the golds are a model's own, all are judged against the baseline's. The
    arguments that are not listed here are those of `shorten`.

    Args:
        before: The folder of the original model's evaluation, or of a run.
        after: The folder of the changed model's evaluation, or of a run.
        more: Further such folders. Each then gets a row.
        worst: List so many of the problems whose solve rate fell most.

    Example:
        >>> after = tersely.evaluate("runs/dler/model", "test.jsonl", "evals/after")
        >>> print(tersely.compare("evals/before", "evals/after", cut=50).reason)
    """
    show_messages()
    wanted = given(cut=cut, max_loss=max_loss)
    Goal.parse(wanted)
    if worst < 0:
        raise InputError("--worst is a number of problems. Give 0 or more.")
    folders = [Path(folder) for folder in (before, after, *more) if folder is not None]
    first, *others = map(Tested.open, folders, short_names(folders))
    if not (tested := [first, *others] if first.original else others):
        raise InputError(f"'{before}' is one evaluation. Name a second to compare it with, or name a run.")
    baseline, goal = (
        first.original or first.evaluation,
        Goal.parse(tested[-1].config.get("goal", {}) | wanted),
    )
    columns = [slices] if isinstance(slices, str) else slices
    results = [one.against(baseline, goal, columns, worst) for one in tested]
    for difference in differences(baseline, tested[-1].evaluation):
        log.warning(difference)  # for a program that does not read the doubts
    return replace(results[-1], runs=tabulate(tested, results) if len(tested) > 1 else [])
