"""Whether a change of model meets a goal, judged on the same problems."""

import math
from bisect import bisect_left
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from tersely.config.goal import Goal
from tersely.core.values import LeftOut, Measure
from tersely.evaluation import intervals
from tersely.evaluation.intervals import Estimate, Values

Verdict = Literal["pass", "fail", "inconclusive"]
Standing = Literal["held", "unproven", "regressed"]

_FOUR_TIMES_IN_FIVE = 0.84  # standard errors, by which a margin must exceed the reach to settle so often


@dataclass(frozen=True)
class Outcomes:
    """These arrays hold each problem's mean over its samples.

    Attributes:
        accuracy: The share of its responses that are known to be correct.
        tokens: Their length.
        thinking: The part of that which comes before the reply.
        best_accuracy: The share that would be correct, had every response without a grade been so.
        runaways: The share that were cut off, at `cap` tokens or more.
        capped_tokens: Their length up to `cap`. One whose length is unknown counts as that long.
        cap: The length that 95% of the original's responses keep to.
    """

    accuracy: Values
    tokens: Values
    thinking: Values
    best_accuracy: Values
    runaways: Values
    capped_tokens: Values
    cap: int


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
        status: `regressed` then, `held` if the whole interval lies within that loss, and else `unproven`.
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
    status: Standing = field(default="unproven", kw_only=True)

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
class TaskChange(Slice):
    """The change on one of the test's tasks. It has the fields of `Slice`.

    Attributes:
        name: The task's name.
        verifier: The name of its verifier.
        tokens_before: The original's mean length on it.
        tokens_after: The changed model's.
        reply_ratio: The length of the changed model's replies as a multiple of the original's. It is None if
            no problem has a finished reply of both.
        reply: Where replies must be kept, `held` if the whole interval of that ratio lies between 3/4 and
            4/3, `regressed` if it lies outside, and else `unproven`. Elsewhere it is None.
    """

    name: str
    verifier: str
    tokens_before: float
    tokens_after: float
    reply_ratio: float | None
    reply: Standing | None

    def __str__(self) -> str:
        return f"The task {self.name!r} ({self.problems:,} problems)"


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


@dataclass(frozen=True, kw_only=True)
class Comparison:
    """A comparison judges two evaluations of the same problems against a goal. Shares run from 0 to 1.

    Attributes:
        verdict: `pass` if both intervals clear the goal, `fail` if either lies wholly short of it, and
            otherwise `inconclusive`. A task, a slice or a guard that regressed fails it too, as does a proven
            rise in runaways. Where the evaluations are no fair test of the model, there is no pass.
        reason: The verdict in plain sentences.
        accuracy_before: The original's accuracy.
        accuracy_after: The changed model's accuracy.
        accuracy_change: The second less the first.
        accuracy_change_ci: The 95% interval of that change. Its lower end holds even if all the original's
            responses that have no grade were right.
        tokens_before: The original's mean length.
        tokens_after: The changed model's mean length.
        token_cut: The share of the total tokens that was saved.
        token_cut_ci: The 95% interval of that share. Its lower end is proven for responses that count up to
            `token_cap` tokens.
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
        prompt_tokens: The mean tokens of the original's prompts, or None if they were not counted.
        all_tokens_cut: The share of all tokens that was saved, those of the prompts included.
        tasks: The change on each task.
        ungraded: The number of the data's rows that no verifier could judge.
        untested: The share of the data that the verdict says nothing about. It has those rows, prompts that
            were too long, and problems or tasks on which the original is next to never right. Over a fifth
            prevents a pass.
        conversation_tokens: Where the test has several turns of a conversation, the mean tokens of all those
            turns together, before and after.
        slices: The change for each value of the columns that were sliced by.
        guards: The change on each guard's data.
        worst: If asked for, the problems whose solve rate fell most.
        runs: If several were compared with one baseline, a row for each: its `name`, the `settings` that
            differ, and its verdict's fields.
        token_cap: The length that 95% of the original's responses keep to.
        runaways_before: The share of the original's responses that were cut off, at that length or more.
        runaways_after: The same share of the changed model's.
        runaways_change_ci: The 95% interval of the second less the first.
    """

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
    thinking_tokens_before: float | None = None
    thinking_tokens_after: float | None = None
    reply_tokens_before: float | None = None
    reply_tokens_after: float | None = None
    left_out: list[LeftOut] = field(default_factory=list)
    measure: Measure = "accuracy"
    no_majority: int | None = None
    doubts: list[str] = field(default_factory=list)
    prompt_tokens: float | None = None
    all_tokens_cut: float | None = None
    tasks: list[TaskChange] = field(default_factory=list)
    ungraded: int = 0
    untested: float = 0.0
    conversation_tokens: tuple[float, float] | None = None
    slices: list[Slice] = field(default_factory=list)
    guards: list[Guard] = field(default_factory=list)
    worst: list[Regression] = field(default_factory=list)
    runs: list[dict[str, Any]] = field(default_factory=list)
    token_cap: int = 0
    runaways_before: float = 0.0
    runaways_after: float = 0.0
    runaways_change_ci: tuple[float, float] = (0.0, 0.0)


@dataclass(frozen=True)
class Requirement:
    """A goal has two requirements, on accuracy and on length. Each says that an estimate is at least `least`.

    For a change in accuracy, `noise` is the variance of that change on a single problem.
    """

    estimate: Estimate
    least: float
    noise: float | None = None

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
        if self.margin > 0 and (noise := self.noise) is not None:
            # With little noise, the allowance for unseen losses decides, and that shrinks much faster.
            def settles(count: int) -> bool:
                slack = _FOUR_TIMES_IN_FIVE * math.sqrt(noise / count)
                return intervals.least_reach(noise, count) + slack <= self.margin

            return bisect_left(range(10**12), True, lo=problems + 1, key=settles)
        reach = self.estimate.value - (self.estimate.low if self.margin > 0 else self.estimate.high)
        return problems * ((1 + _FOUR_TIMES_IN_FIVE / intervals.Z) * reach / self.margin) ** 2


def requirements(before: Outcomes, after: Outcomes, goal: Goal) -> tuple[Requirement, Requirement]:
    """Return the requirement on accuracy, and that on length, as they were measured."""
    return (
        Requirement(intervals.accuracy_change(before.accuracy, after.accuracy), -goal.max_loss / 100),
        Requirement(intervals.token_cut(before.tokens, after.tokens), goal.cut / 100),
    )


def judge(before: Outcomes, after: Outcomes, goal: Goal, measure: Measure = "accuracy") -> Comparison:
    """Judge a change by its intervals alone. A pass rests on their lower ends, which assume the worst."""
    change, saving = requirements(before, after, goal)
    worst = intervals.one_of_several_changes(before.best_accuracy, after.accuracy, 1)
    noise = float((after.accuracy - before.best_accuracy).var())
    accuracy = Requirement(replace(worst, high=change.estimate.high), change.least, noise)
    proven = min(saving.estimate.low, intervals.least_cut(before.tokens, after.capped_tokens, before.cap))
    likely = min(saving.estimate.value, 1 - float(after.capped_tokens.sum() / (before.tokens.sum() or 1)))
    cut = Requirement(Estimate(likely, proven, saving.estimate.high), saving.least)

    both, problems = (accuracy, cut), len(before.accuracy)
    verdicts = {part.verdict for part in both}
    verdict: Verdict = "fail" if "fail" in verdicts else "pass" if verdicts == {"pass"} else "inconclusive"
    reason, needed = f"{_about_accuracy(accuracy, measure)} {_about_length(cut, before.cap)}", None
    if verdict == "inconclusive":
        if change.margin > 0 >= accuracy.margin or saving.margin > 0 >= cut.margin:
            reason += " The verdict turns on unknown grades or lengths, so more problems would not help."
        elif needed := _problems_needed(both, problems):
            outcome = "pass" if all(part.margin > 0 for part in both) else "fail"
            reason += f" If these figures hold, about {needed:,} problems would settle it as a {outcome}."
        else:
            reason += " The result lies on the goal itself, so no number of problems would settle it."
    return Comparison(
        verdict=verdict,
        reason=reason,
        accuracy_before=float(before.accuracy.mean()),
        accuracy_after=float(after.accuracy.mean()),
        accuracy_change=change.estimate.value,
        accuracy_change_ci=accuracy.estimate.interval,
        tokens_before=float(before.tokens.mean()),
        tokens_after=float(after.tokens.mean()),
        token_cut=saving.estimate.value,
        token_cut_ci=cut.estimate.interval,
        goal_cut=goal.cut / 100,
        goal_max_loss=goal.max_loss / 100,
        problems=problems,
        problems_needed=needed,
        measure=measure,
        token_cap=before.cap,
        runaways_before=float(before.runaways.mean()),
        runaways_after=float(after.runaways.mean()),
        runaways_change_ci=intervals.share_change(before.runaways, after.runaways).interval,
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
        "pass": f"{it} holds: its change is at least {low:+z.1f} points, and {goal}.",
        "fail": f"{it} falls short: its change is at most {high:+z.1f} points, and {goal}.",
        "inconclusive": f"{it} is in doubt: its change is {low:+z.1f} to {high:+z.1f} points, and {goal}.",
    }[accuracy.verdict]


def _about_length(cut: Requirement, cap: int) -> str:
    (low, high), goal = cut.estimate.interval, f"the goal is {100 * cut.least:g}%"
    return {
        "pass": f"The token cut is enough: it is at least {low:.1%}, and {goal}. "
        f"That is proven with a cap of {cap:,} tokens on each response.",
        "fail": f"The token cut falls short: it is at most {high:.1%}, and {goal}.",
        "inconclusive": f"The token cut is in doubt: it is {low:.1%} to {high:.1%}, and {goal}.",
    }[cut.verdict]


def describe_left_out(entry: LeftOut) -> str:
    return f"Left out of {entry['part']}, because {entry['reason']}: {entry['problems']:,}."


def describe_agreement(no_majority: int | None) -> str:
    meaning = (
        "Agreement is the share of responses that give the original's own answer, which may be wrong. The "
        "original's is measured on fresh samples."
    )
    if not no_majority:
        return meaning
    return f"{meaning} Problems with no clear majority count too, by their commonest answer: {no_majority:,}."


def describe_control(kind: str, limit: int | None) -> str:
    names = {
        "off": "asked with thinking off",
        "brief": "told to be brief",
        "low": "asked for a low effort",
        "budget": f"held to {limit} tokens of thinking",
        "cut": f"cut at {limit}",
        "forced": f"forced to answer at {limit}",
    }
    return names[kind]
