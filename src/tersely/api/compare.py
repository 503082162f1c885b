"""`tersely compare`."""

import logging
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path

from tersely.config.layers import given
from tersely.config.schema import Goal
from tersely.errors import InputError, suggest
from tersely.evaluation.comparison import Comparison
from tersely.evaluation.verdict.doubts import COMPARED_SETTINGS, about_the_making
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
    intended: Sequence[str] = (),
) -> Comparison:
    """Judge evaluations or runs on the same problems against a goal.

    The baseline is the first folder, or if that is a run, its original. The verdict is on the last folder,
    and by that run's own goal unless you give one. Evaluations that differ in their problems or their grader
    raise `InputError`. If the golds are a model's own, all are judged against the baseline's. The
    arguments that are not listed here are those of `shorten`.

    Args:
        before: The folder of the original model's evaluation, or of a run.
        after: The folder of the changed model's evaluation, or of a run.
        more: Further such folders. Each then gets a row.
        worst: List so many of the problems whose solve rate fell most.
        intended: A setting, such as `temperature`, that is meant to differ although the model does too.

    Example:
        >>> after = tersely.evaluate("runs/dler/model", "test.jsonl", "evals/after")
        >>> print(tersely.compare("evals/before", "evals/after", cut=50).reason)
    """
    show_messages()
    wanted = given(cut=cut, max_loss=max_loss)
    Goal.parse(wanted)
    if worst < 0:
        raise InputError("--worst is a number of problems. Give 0 or more.")
    intended = [intended] if isinstance(intended, str) else intended
    for name in intended:
        if name not in COMPARED_SETTINGS:
            raise InputError(f"--intended names no setting '{name}'. {suggest(name, COMPARED_SETTINGS)}")
    folders = [Path(folder) for folder in (before, after, *more) if folder is not None]
    first, *others = map(Tested.open, folders, short_names(folders))
    if not (tested := [first, *others] if first.original else others):
        raise InputError(f"'{before}' is one evaluation. Name a second to compare it with, or name a run.")
    baseline, goal = (
        first.original or first.evaluation,
        Goal.parse(tested[-1].config.get("goal", {}) | wanted),
    )
    columns = [slices] if isinstance(slices, str) else slices
    results = [one.against(baseline, goal, columns, worst, intended) for one in tested]
    for doubt in about_the_making(baseline, tested[-1].evaluation, intended):
        if doubt.text in results[-1].doubts:
            log.warning(doubt.text)  # for a program that does not read the doubts
    return replace(results[-1], runs=tabulate(tested, [*map(asdict, results)]) if len(tested) > 1 else [])
