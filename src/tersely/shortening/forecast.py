"""Forecasting the final test from the validation problems."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from statistics import NormalDist, fmean

from tersely.config.schema import Goal
from tersely.evaluation.intervals import Z, unseen_share
from tersely.evaluation.readiness import FEW_OF_THE_CORRECT, SCARCE
from tersely.evaluation.stored import StoredEvaluation
from tersely.storage.records import ResponseRow
from tersely.verdict.comparison import Requirement, requirements
from tersely.verdict.pairing import in_equal_detail, pair
from tersely.verdict.power import power_of
from tersely.verdict.proof import Forecast

_NEXT_TO_NONE = SCARCE / 2  # of all responses; less will do than for a fixed limit, since this one tightens


@dataclass(frozen=True)
class Forecaster:
    """Forecasts the final test from validations. `original` is the folder of the original's validation.

    Training that is `rewarded` needs responses that are both correct and short to learn from.
    """

    original: Path
    goal: Goal
    test_problems: int
    test_samples: int
    rewarded: bool = True

    @cached_property
    def _before(self) -> StoredEvaluation:
        return StoredEvaluation(self.original)

    @property
    def original_length(self) -> float:
        return self._before.result.mean_tokens

    def forecast(self, candidate: StoredEvaluation) -> Forecast:
        before, after = pair(*in_equal_detail(self._before, candidate))
        accuracy, cut = requirements(before, after, self.goal)
        size_ratio = len(before.accuracy) / self.test_problems
        # The verdict takes the worst of the unknown grades, and allows for a response at the cap.
        unknown = float((before.best_accuracy - before.accuracy).mean())
        unseen = (
            (before.cap - after.capped_tokens.mean())
            / before.tokens.mean()
            * unseen_share(self.test_problems)
        )
        return Forecast(
            accuracy_change=accuracy.estimate.value,
            token_cut=cut.estimate.value,
            accuracy_chance=_chance(accuracy, unknown, size_ratio),
            cut_chance=_chance(cut, float(unseen), size_ratio),
            fell=accuracy.margin < -accuracy.estimate.error,
            short_enough=cut.margin >= 0,
            measure=candidate.result.measure,
        )

    def doubts(self) -> list[str]:
        """List what the original's responses say against the goal, or against its test."""
        groups = list(self._before.groups())
        return [
            *self._about_the_goal([row for rows in groups for row in rows]),
            *self._about_the_test(groups),
        ]

    def _about_the_goal(self, rows: Sequence[ResponseRow]) -> Iterator[str]:
        correct = [row["tokens"] for row in rows if row["correct"]]
        accuracy = len(correct) / len(rows)
        target = (1 - self.goal.cut / 100) * fmean(row["tokens"] for row in rows)
        fit = sum(tokens <= target for tokens in correct)
        measure = self._before.result.measure
        right, good = ("right", "correct") if measure == "accuracy" else ("consistent", "consistent")
        if self.rewarded and accuracy < SCARCE:
            yield (
                f"The goal may be out of reach: only {accuracy:.1%} of the original's responses are {right}, "
                "too few to learn from. Use easier data or a stronger model."
            )
        elif self.rewarded and (fit < FEW_OF_THE_CORRECT * len(correct) or fit <= _NEXT_TO_NONE * len(rows)):
            how_many = f"only {fit}" if fit else "none"
            yield (
                f"The goal may be out of reach: it asks for {target:.0f} tokens a response, which fits "
                f"{how_many} of the original's {len(correct)} {good} ones. A lower --cut is safer."
            )
        if accuracy <= self.goal.max_loss / 100:
            yield f"The original is {right} {accuracy:.1%} of the time, and the goal lets it lose all that."
        if (cut_off := fmean(row["status"] == "cut_off" for row in rows)) > max(self.goal.max_loss, 0) / 100:
            yield (
                f"The evaluation's limit cuts off {cut_off:.0%} of the original's responses, and a pass has "
                "to survive their having been right. Raise it with --set eval.max_tokens=N."
            )

    def _about_the_test(self, groups: Sequence[Sequence[ResponseRow]]) -> Iterator[str]:
        """Warn if the test is too small even for a model that is as good as the original on every problem."""
        outcomes = [[row["correct"] for row in group] for group in groups]
        power = power_of(outcomes, self.test_problems, self.test_samples, self.goal)
        if (gain := 100 * power.reach - self.goal.max_loss) > 0:
            needed = power.problems_needed
            fix = f"Give --eval-data {needed:,} problems or more, or raise" if needed else "Raise"
            yield (
                f"The test is too small to show that {self._before.result.measure} merely holds: "
                f"{self.test_problems:,} problems measure its change to {100 * power.reach:.1f} points at "
                f"best, so a pass needs a gain of {gain:.1f} or more. {fix} --max-loss."
            )


def _chance(requirement: Requirement, allowance: float, size_ratio: float) -> float:
    """Compute the chance of a pass, from the error of the validation and that of the test."""
    error = requirement.estimate.error
    test_error = error * math.sqrt(size_ratio)
    return NormalDist().cdf((requirement.margin - allowance - Z * test_error) / math.hypot(error, test_error))
