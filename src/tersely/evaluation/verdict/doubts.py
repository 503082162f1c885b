"""What speaks against a comparison, in the test's own figures. Some doubts void it, and prevent a pass."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tersely.config.schema import Goal
from tersely.evaluation import intervals
from tersely.evaluation.comparison import Comparison, Slice, judge
from tersely.evaluation.stored import StoredEvaluation
from tersely.evaluation.verdict.overlap import seen_in_training
from tersely.evaluation.verdict.pairing import pair
from tersely.inference.settings import Sampling
from tersely.prompting import PromptSettings
from tersely.types import describe_control

# Shares of a baseline's responses. Above the first, they are weighed, and above the second they void it.
OFTEN_CUT_OFF, _MOSTLY_CUT_OFF = 0.1, 0.5
_OFTEN_UNGRADED, _MOSTLY_UNGRADED = 0.01, 0.2
# Shares of a test's problems.
_MOSTLY_SEEN, _MANY_COPIES = 0.2, 0.05
_RIGHT_ENOUGH = 0.05  # whatever the goal allows it to lose
_STEEP_FALL, _FEWEST_IN_A_FALL = 0.5, 3


@dataclass(frozen=True)
class Doubt:
    text: str
    voids: bool = False


def find_doubts(
    before: StoredEvaluation, after: StoredEvaluation, result: Comparison, goal: Goal
) -> list[Doubt]:
    """List the doubts about `result`, which judges these two evaluations by their intervals alone."""
    return [
        *_about_the_original(before, after, result),
        *_about_unfinished(before, after, result),
        *_about_the_problems(before, after, result, goal),
        *(Doubt(text) for text in differences(before, after)),
    ]


def about_slices(slices: Sequence[Slice], guards: Sequence[Slice], goal: Goal) -> list[Doubt]:
    """List the falls that are too small to be sure of: a slice's if it is steep, and any guard's."""
    steep = [s for s in slices if s.accuracy_change <= -_STEEP_FALL and s.problems >= _FEWEST_IN_A_FALL]
    lower = [guard for guard in guards if guard.accuracy_change < -max(goal.max_loss, 0) / 100]
    return [
        Doubt(
            f"{one} went from {one.accuracy_before:.0%} to {one.accuracy_after:.0%}, on too few to be sure."
        )
        for one in (*steep, *lower)
        if not one.regressed
    ]


def differences(before: StoredEvaluation, after: StoredEvaluation) -> Iterator[str]:
    if (versions := (before.verifier["version"], after.verifier["version"]))[0] != versions[1]:
        both = "{} and {}".format(*versions)
        yield f"The evaluations had other versions of the verifier ({both}), which may grade otherwise."
    limits = sorted(side.record["max_tokens"] for side in (before, after))
    if limits[0] != limits[1]:
        yield "The evaluations had token limits of {:,} and {:,}, so both are judged at the lower.".format(
            *limits
        )
    names = [name for name in Sampling.model_fields if before.settings.get(name) != after.settings.get(name)]
    prompts = [side.record["config"].get("prompt", {}) for side in (before, after)]
    names += [
        f"prompt.{name}"
        for name in PromptSettings.model_fields
        if name != "date" and (prompts[0].get(name) or None) != (prompts[1].get(name) or None)
    ]
    names += sorted({*before.record.get("refused", ())} ^ {*after.record.get("refused", ())} - {*names})
    if names:
        yield f"The evaluations differ in {', '.join(names)}, which may explain part of the change."


def _about_the_original(
    before: StoredEvaluation, after: StoredEvaluation, result: Comparison
) -> Iterator[Doubt]:
    if control := before.settings.get("control"):
        how = describe_control(control, before.settings.get("control_limit"))
        yield Doubt(
            f"The baseline is a control: the model was {how}. Evaluate it without --control.", voids=True
        )
    right = "is right" if result.measure == "accuracy" else "agrees with itself"
    share, least = result.accuracy_before, intervals.least_accuracy(pair(before, after)[0].accuracy)
    gained = share > 0 and result.accuracy_change_ci[0] > 0
    if least <= min(max(result.goal_max_loss, 0), _RIGHT_ENOUGH) and not gained:
        yield Doubt(
            f"The original {right} only {share:.1%} of the time, too seldom to show what was kept. Check the "
            "verifier and the token limit, or use more or easier problems.",
            voids=True,
        )
    elif share <= result.goal_max_loss:
        lets = f"The original {right} {share:.1%} of the time, and the goal lets it lose all that."
        yield Doubt(lets, voids=not result.accuracy_after)


def _about_unfinished(
    before: StoredEvaluation, after: StoredEvaluation, result: Comparison
) -> Iterator[Doubt]:
    """Weigh the responses that count as wrong without a grade. The original's flatter the change."""
    room = result.accuracy_change_ci[0] + result.goal_max_loss

    def overturns(first: float, second: float) -> bool:
        """Tell whether the goal would be missed had they been right as often as the original's others."""
        return 0 <= room < (first - second) * result.accuracy_before / (1 - first)

    first, second = before.result.truncated, after.result.truncated
    if first > OFTEN_CUT_OFF:
        yield Doubt(
            f"The token limit cut off {first:.0%} of the original's responses, which understates its "
            f"{result.measure} and its length. Raise eval.max_tokens above {before.result.max_tokens:,}.",
            voids=first > _MOSTLY_CUT_OFF or overturns(first, second),
        )
    counts = [side.result.grader_failures for side in (before, after)]
    first, second = (
        n / (side.result.problems * side.result.samples)
        for n, side in zip(counts, (before, after), strict=True)
    )
    if any(counts):
        yield Doubt(
            f"The verifier gave no verdict on {counts[0]:,} of the original's responses ({first:.1%}) and "
            f"{counts[1]:,} of the other's ({second:.1%}), which count as wrong. samples.jsonl says why.",
            voids=first > _MOSTLY_UNGRADED or (first > _OFTEN_UNGRADED and overturns(first, second)),
        )


def _about_the_problems(
    before: StoredEvaluation, after: StoredEvaluation, result: Comparison, goal: Goal
) -> Iterator[Doubt]:
    rows = len(before.means)
    if rows - result.problems > _MANY_COPIES * rows:
        yield Doubt(
            f"Some of the test's {rows:,} rows are copies or rewordings, so it counts as {result.problems:,}."
        )
    if seen := seen_in_training(after):
        text = (
            f"The model was trained on {len(seen):,} of the test's {rows:,} problems, or on copies of them."
        )
        if len(seen) > _MOSTLY_SEEN * rows:
            yield Doubt(f"{text} Test it on others.", voids=True)
            return
        rest = judge(*pair(before, after, (key for key in before.means if key not in seen)), goal)
        change = f"{100 * rest.accuracy_change:+.1f} points"
        yield Doubt(
            f"{text} On the others the change is {change}, with the verdict {rest.verdict}.",
            voids=rest.verdict != "pass",
        )
