"""Judging every row of a verification, and all of them together."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean

from tersely.config.goal import Goal, ShortenGoal
from tersely.evaluation import intervals
from tersely.evaluation.intervals import Estimate
from tersely.evaluation.stored import Key, StoredEvaluation
from tersely.tasks.names import with_verifier
from tersely.verdict.comparison import Standing, TaskChange, Verdict, judge
from tersely.verdict.doubts import Doubt, find_doubts
from tersely.verdict.pairing import on_equal_terms, pair
from tersely.verdict.power import Noise, Size
from tersely.verdict.replies import Replies
from tersely.verdict.tasks import (
    about_replies,
    doubts_about_coverage,
    is_blind,
    judge_task,
    replies_that_changed,
    untested_share,
)
from tersely.verifying.result import TaskCheck

Finding = tuple[Standing, str]  # a reason why a row is not held

_NAMED = 5


@dataclass(frozen=True)
class Tested:
    """Both models' evaluations of one set of data. `name` goes before its tasks', if it has one."""

    name: str
    under: str
    before: StoredEvaluation
    after: StoredEvaluation


def judge_all(tests: Sequence[Tested], asked: ShortenGoal) -> tuple[list[TaskCheck], list[str]]:
    """Return a row for each task of each test, and the doubts. The rows share their error rate."""
    among, checks, doubts = sum(len(test.before.tasks) for test in tests), [], []
    for test in tests:
        before, after = on_equal_terms(test.before, test.after)
        replies = Replies.of(before, after, keep_all=False)
        goals = {name: _goal(before, keys, asked, among) for name, keys in before.tasks.items()}
        changes = [judge_task(before, after, name, replies, goal, among) for name, goal in goals.items()]
        loosest = max(goals.values(), key=lambda goal: goal.max_loss)
        whole = judge(*pair(before, after), loosest, before.result.measure)
        found = find_doubts(before, after, whole, loosest, intended=["control"])
        found += [
            *doubts_about_coverage(before, changes, untested_share(before, changes)),
            *replies_that_changed(before, changes),
        ]
        doubts += [doubt.text for doubt in found]
        checks += [
            _check(test, before, after, change, goals[change.name], found, among) for change in changes
        ]
    return checks, [*dict.fromkeys(doubts)]


def verdict_on(checks: Sequence[TaskCheck]) -> tuple[Verdict, str]:
    """Pass only if every row is held, and otherwise name those that are not."""
    outcomes: dict[Standing, Verdict] = {"regressed": "fail", "unproven": "inconclusive"}
    for status, verdict in outcomes.items():
        if named := [f"{check} is {status}. {check.reason}" for check in checks if check.status == status]:
            more = [f"So are {len(named) - _NAMED:,} more rows."] * (len(named) > _NAMED)
            return verdict, " ".join(named[:_NAMED] + more)
    worst = math.floor(1000 * min(check.accuracy_change_ci[0] for check in checks)) / 10
    loss = f"none has lost more than {-worst:.1f} points" if worst < 0 else "none has lost anything"
    return "pass", f"Every row is held, and {loss}."


def _goal(before: StoredEvaluation, keys: Sequence[Key], asked: ShortenGoal, among: int) -> Goal:
    """Give a row's goal. Unless it is given, its margin comes from the first model's responses alone."""
    outcomes = [[one.correct for one in before.responses[key]] for key in keys]
    accuracy = fmean(map(fmean, outcomes))
    # With one response a problem, all the variance between the problems may be luck.
    noise = Noise.of_equals(outcomes) if before.result.samples > 1 else Noise(2 * accuracy * (1 - accuracy))
    size = Size(len({before.clusters[key] for key in keys}), before.result.samples)
    goal = asked.settled(noise.margin(size, among))
    return goal if asked.cut is not None else goal.model_copy(update={"cut": -math.inf})


def _check(
    test: Tested,
    before: StoredEvaluation,
    after: StoredEvaluation,
    change: TaskChange,
    goal: Goal,
    doubts: Sequence[Doubt],
    among: int,
) -> TaskCheck:
    findings = [*_about_accuracy(change, goal), *_about_length(before, after, change, goal, among)]
    findings += [("unproven", doubt.text) for doubt in doubts if doubt.voids]
    status: Standing = min((status for status, _ in findings), default="held")  # regressed comes first
    return TaskCheck(
        task=with_verifier(test.name, change.name, len(before.tasks) > 1),
        under=test.under,
        verifier=change.verifier,
        measure=before.result.measure,
        problems=change.problems,
        accuracy_before=change.accuracy_before,
        accuracy_after=change.accuracy_after,
        accuracy_change_ci=change.accuracy_change_ci,
        max_loss=goal.max_loss / 100,
        tokens_before=change.tokens_before,
        tokens_after=change.tokens_after,
        token_cut=change.token_cut,
        status=status,
        reason=" ".join(text for own, text in findings if own == status),
    )


def _about_accuracy(change: TaskChange, goal: Goal) -> Iterator[Finding]:
    low, high = (100 * bound for bound in change.accuracy_change_ci)
    if change.status != "held":
        shares = f"It goes from {change.accuracy_before:.1%} to {change.accuracy_after:.1%}"
        more = " More problems or samples may settle that." * (change.status == "unproven")
        yield (
            change.status,
            f"{shares}, by {low:+z.1f} to {high:+z.1f} points, and may lose {goal.max_loss:g}.{more}",
        )
    if is_blind(change):
        yield "unproven", "Neither model is right often enough to show a loss."
    if change.reply not in (None, "held"):
        yield change.reply or "unproven", about_replies(change)


def _about_length(
    before: StoredEvaluation, after: StoredEvaluation, change: TaskChange, goal: Goal, among: int
) -> Iterator[Finding]:
    first, second = pair(before, after, before.tasks[change.name])
    if intervals.share_change(first.runaways, second.runaways).among(among).low > 0:
        shares = f"from {first.runaways.mean():.1%} to {second.runaways.mean():.1%}"
        yield "regressed", f"Responses that run on to the limit rise {shares}."
    if math.isfinite(goal.cut):
        cut = Estimate(change.token_cut, *judge(first, second, goal).token_cut_ci).among(among)
        if cut.low < goal.cut / 100:
            status: Standing = "regressed" if cut.high < goal.cut / 100 else "unproven"
            yield status, f"Its token cut is {cut.low:.1%} to {cut.high:.1%}, and the goal is {goal.cut:g}%."
