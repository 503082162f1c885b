"""The ways to shorten the original without training it, which `shorten` tries first and tests last."""

import logging
from bisect import bisect_left
from collections.abc import Mapping
from statistics import fmean

from tersely.config.goal import ShortenGoal
from tersely.core.errors import InputError
from tersely.core.values import Control
from tersely.evaluation.evaluator import Evaluator
from tersely.evaluation.stored import StoredEvaluation
from tersely.rollout.policy import Policy
from tersely.shortening.forecast import Forecaster
from tersely.shortening.run import Shortening
from tersely.verdict.comparison import Comparison, describe_control, judge
from tersely.verdict.pairing import pair

log = logging.getLogger(__name__)


_WORTH_TELLING = 30  # percent, where the goal names no cut and training may get far more


def free_ways(test: Evaluator) -> list[Control]:
    """List the controls that need only another prompt."""
    return ["off", "brief"] if test.has_thinking_switch else ["brief"]


def try_free_ways(run: Shortening, policy: Policy, forecaster: Forecaster) -> None:
    """Say before training if another prompt already meets the goal on the validation problems."""
    for kind in free_ways(run.evaluator):
        out = run.folder.evaluation(0).with_name(kind)
        try:
            run.evaluator.changed(control=kind, samples=1).run_afresh(policy, out)
        except InputError:
            continue  # the test says why it has to leave this control out
        result = judge(*pair(forecaster.original, StoredEvaluation(out)), forecaster.goal, run.test.measure)
        if _does_as_well(result, run.config.goal):
            log.warning(
                f"You may need no training. On the validation problems, {_describe(kind, result)}. To test "
                f"that alone, stop this run, and compare `tersely eval` with and without --control {kind}."
            )


def about_free_ways(controls: Mapping[str, Comparison], asked: ShortenGoal) -> list[str]:
    """Give a sentence for each free way that does as well in the test."""
    return [
        f"You may need no training: {_describe(kind, result)}, on {result.problems:,} test problems."
        for kind, result in controls.items()
        if kind in ("off", "brief") and _does_as_well(result, asked)
    ]


def _does_as_well(result: Comparison, asked: ShortenGoal) -> bool:
    """Tell whether the measured figures meet the goal. One sample of each problem can seldom prove that."""
    cut = _WORTH_TELLING if asked.cut is None else asked.cut
    within = result.accuracy_change >= -result.goal_max_loss and result.token_cut >= cut / 100
    return within and result.verdict != "fail" and result.accuracy_after > 0


def _describe(kind: str, result: Comparison) -> str:
    return (
        f"the original, {describe_control(kind, None)}, takes {result.token_cut:.0%} fewer tokens, and its "
        f"{result.measure} changes by {100 * result.accuracy_change:+z.1f} points"
    )


def equal_budget(original: StoredEvaluation, trained: StoredEvaluation) -> int:
    """Find the thinking budget under which the original's responses would have the trained mean length.

    A reply is taken to keep its length. A response that does not think is all working, and has no reply.
    """
    rows = [row for rows in original.groups() for row in rows]
    thinking = [row.get("thinking_tokens") or row["tokens"] for row in rows]
    replies = [
        row["tokens"] - own for row, own in zip(rows, thinking, strict=True) if row["status"] != "cut_off"
    ]
    wanted, budgets = trained.result.mean_tokens - fmean(replies or [0]), range(1, max(thinking))
    return 1 + bisect_left(budgets, wanted, key=lambda budget: fmean(min(own, budget) for own in thinking))
