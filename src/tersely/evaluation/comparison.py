"""Whether a change of model meets a goal, judged on the same problems."""

import math
from dataclasses import dataclass, field
from typing import Any, Literal

from tersely.config.schema import Goal
from tersely.evaluation import intervals
from tersely.evaluation.intervals import Estimate, Values
from tersely.types import Measure

Verdict = Literal["pass", "fail", "inconclusive"]

_FOUR_TIMES_IN_FIVE = (intervals.Z + 0.84) / intervals.Z  # the margin, in half-widths, that settles so often


@dataclass(frozen=True)
class Outcomes:
    """These arrays hold each problem's mean over its samples."""

    accuracy: Values
    tokens: Values
    thinking: Values | None = None


@dataclass(frozen=True)
class Slice:
    """The change on the problems with one value of a column, or on one guard's data.

    Attributes:
        column: The column, or `guard` for a guard.
        value: Its value, which is None where a row has none. For a guard it is the name of its data.
        problems: The number of distinct problems.
        accuracy_before: The original's accuracy on them.
        accuracy_after: The changed model's accuracy.
        accuracy_change: The second less the first.
        accuracy_change_ci: The interval of that change. Those of all slices hold together 95% of the time.
        token_cut: The share of their tokens that was saved.
        regressed: Whether the whole interval lies beyond the loss that the goal allows.
    """

    column: str
    value: Any
    problems: int
    accuracy_before: float
    accuracy_after: float
    accuracy_change: float
    accuracy_change_ci: tuple[float, float]
    token_cut: float
    regressed: bool

    def __str__(self) -> str:
        return f"The slice {self.column} = {self.value!r} ({self.problems:,} problems)"


@dataclass(frozen=True)
class Guard(Slice):
    """The change on another task, which the model must not lose. It has the fields of `Slice`.

    Attributes:
        verifier: The name of its own verifier.
        measure: `accuracy`, or `agreement` if its data has no golds.
    """

    verifier: str
    measure: Measure

    def __str__(self) -> str:
        return f"The guard {self.value!r} ({self.problems:,} problems)"


@dataclass(frozen=True)
class Regression:
    """A problem that the changed model solves less often.

    Attributes:
        id: The data's own `id`, or else its line.
        problem: Its question.
        gold: Its gold.
        solve_rate_before: The share of the original's responses that are correct.
        solve_rate_after: The same share of the changed model's.
    """

    id: str
    problem: str
    gold: str
    solve_rate_before: float
    solve_rate_after: float


@dataclass(frozen=True)
class Figures:
    """The fields that a comparison takes by position. `Comparison` describes them."""

    verdict: Verdict
    reason: str
    accuracy_before: float
    accuracy_after: float
    accuracy_change: float
    accuracy_change_ci: tuple[float, float]
    tokens_before: float
    tokens_after: float
    token_cut: float
    token_cut_ci: tuple[float, float]
    goal_cut: float
    goal_max_loss: float
    problems: int
    problems_needed: int | None


@dataclass(frozen=True, kw_only=True)
class Comparison(Figures):
    """A comparison judges two evaluations of the same problems against a goal. Shares run from 0 to 1.

    Attributes:
        verdict: `pass` if both intervals clear the goal, `fail` if either lies wholly short of it, and
            otherwise `inconclusive`. A slice or a guard that regressed fails it too, and a doubt that voids
            the comparison makes a pass inconclusive.
        reason: The verdict in plain sentences.
        accuracy_before: The original's accuracy.
        accuracy_after: The changed model's accuracy.
        accuracy_change: The second less the first.
        accuracy_change_ci: The 95% interval of that change.
        tokens_before: The original's mean length.
        tokens_after: The changed model's mean length.
        token_cut: The share of the total tokens that was saved.
        token_cut_ci: The 95% interval of that share.
        goal_cut: The goal's least cut.
        goal_max_loss: The goal's largest loss of accuracy.
        problems: The number of problems, with all copies of one as one.
        problems_needed: For an inconclusive verdict, the number of problems that would settle it four times
            in five, if the measured figures are true. It is None if they lie on the goal itself.
        thinking_tokens_before: The part of `tokens_before` that comes before the reply, or None if that was
            not counted.
        thinking_tokens_after: The same part of `tokens_after`.
        reply_tokens_before: The rest of `tokens_before`.
        reply_tokens_after: The rest of `tokens_after`.
        left_out: The rows that the verdict does not cover, or that training did not see. Each entry has the
            `part` that they are missing from, the `reason`, their number as `problems`, and the first `ids`.
        measure: `accuracy`, or `agreement` where the golds are the original's own answers. The `accuracy_`
            fields then hold each model's agreement with those, and the original's is on fresh samples.
        no_majority: In agreement, the number of problems on which the original had no clear majority.
        doubts: What speaks against the comparison, in plain sentences.
        slices: The change for each value of the columns that were sliced by.
        guards: The change on each guard's data.
        worst: If asked for, the problems whose solve rate fell most.
        runs: If several were compared with one baseline, a row for each: its `name`, the `settings` that
            differ, and its verdict's fields.
    """

    thinking_tokens_before: float | None = None
    thinking_tokens_after: float | None = None
    reply_tokens_before: float | None = None
    reply_tokens_after: float | None = None
    left_out: list[dict[str, Any]] = field(default_factory=list)
    measure: Measure = "accuracy"
    no_majority: int | None = None
    doubts: list[str] = field(default_factory=list)
    slices: list[Slice] = field(default_factory=list)
    guards: list[Guard] = field(default_factory=list)
    worst: list[Regression] = field(default_factory=list)
    runs: list[dict[str, Any]] = field(default_factory=list)


@dataclass(frozen=True)
class Requirement:
    """A requirement is one half of a goal: the estimate must be at least `least`."""

    estimate: Estimate
    least: float

    @property
    def margin(self) -> float:
        return self.estimate.value - self.least

    @property
    def verdict(self) -> Verdict:
        if self.estimate.low >= self.least:
            return "pass"
        return "fail" if self.estimate.high < self.least else "inconclusive"

    def problems_needed(self, problems: int) -> float:
        if self.verdict != "inconclusive":
            return problems
        if math.isclose(self.margin, 0, abs_tol=1e-9):
            return math.inf
        bound = self.estimate.low if self.margin > 0 else self.estimate.high
        return problems * (_FOUR_TIMES_IN_FIVE * (self.estimate.value - bound) / self.margin) ** 2


def requirements(before: Outcomes, after: Outcomes, goal: Goal) -> tuple[Requirement, Requirement]:
    """Return the requirement on accuracy, and that on length."""
    return (
        Requirement(intervals.accuracy_change(before.accuracy, after.accuracy), -goal.max_loss / 100),
        Requirement(intervals.token_cut(before.tokens, after.tokens), goal.cut / 100),
    )


def judge(before: Outcomes, after: Outcomes, goal: Goal, measure: Measure = "accuracy") -> Comparison:
    accuracy, cut = both = requirements(before, after, goal)
    verdicts, problems = {part.verdict for part in both}, len(before.accuracy)
    verdict: Verdict = "fail" if "fail" in verdicts else "pass" if verdicts == {"pass"} else "inconclusive"
    needed = _problems_needed(both, problems) if verdict == "inconclusive" else None
    reason = f"{_about_accuracy(accuracy, measure)} {_about_length(cut)}"
    if needed:
        outcome = "pass" if all(part.margin > 0 for part in both) else "fail"
        reason += f" If these figures hold, about {needed:,} problems would settle it as a {outcome}."
    elif verdict == "inconclusive":
        reason += " The result lies on the goal itself, so no number of problems would settle it."
    return Comparison(
        verdict=verdict,
        reason=reason,
        accuracy_before=float(before.accuracy.mean()),
        accuracy_after=float(after.accuracy.mean()),
        accuracy_change=accuracy.estimate.value,
        accuracy_change_ci=accuracy.estimate.interval,
        tokens_before=float(before.tokens.mean()),
        tokens_after=float(after.tokens.mean()),
        token_cut=cut.estimate.value,
        token_cut_ci=cut.estimate.interval,
        goal_cut=goal.cut / 100,
        goal_max_loss=goal.max_loss / 100,
        problems=problems,
        problems_needed=needed,
        measure=measure,
    )


def _problems_needed(parts: tuple[Requirement, ...], problems: int) -> int | None:
    """Estimate the test size that would settle the verdict. One part may fail it, but both must pass."""
    failing = [part.problems_needed(problems) for part in parts if part.margin < 0]
    needed = min(failing) if failing else max(part.problems_needed(problems) for part in parts)
    return math.ceil(needed) if math.isfinite(needed) else None


def _about_accuracy(accuracy: Requirement, measure: Measure) -> str:
    low, high, least = (100 * share for share in (*accuracy.estimate.interval, accuracy.least))
    goal = f"the goal is {least + 0:+g} or better"
    it = "Accuracy" if measure == "accuracy" else "Agreement with the original"
    return {
        "pass": f"{it} holds: its change is at least {low:+.1f} points, and {goal}.",
        "fail": f"{it} falls short: its change is at most {high:+.1f} points, and {goal}.",
        "inconclusive": f"{it} is in doubt: its change is {low:+.1f} to {high:+.1f} points, and {goal}.",
    }[accuracy.verdict]


def _about_length(cut: Requirement) -> str:
    (low, high), goal = cut.estimate.interval, f"the goal is {100 * cut.least:g}%"
    return {
        "pass": f"The token cut is enough: it is at least {low:.1%}, and {goal}.",
        "fail": f"The token cut falls short: it is at most {high:.1%}, and {goal}.",
        "inconclusive": f"The token cut is in doubt: it is {low:.1%} to {high:.1%}, and {goal}.",
    }[cut.verdict]
