"""Slot 5: how much better each response is than the rest of its group."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from statistics import fmean, stdev
from typing import Annotated, ClassVar, Literal

from pydantic import BeforeValidator, Field, NonNegativeFloat

from tersely.methods.part import Part
from tersely.options import Options, switch
from tersely.types import Group


class Advantage(Part):
    @abstractmethod
    def compute(self, groups: Sequence[Group]) -> Sequence[Sequence[float]]:
        """One value a response, for all the groups that the step kept."""


class DifficultyWeights(Options):
    """GRPO-LEAD (arXiv 2504.09696): w(x) = easy + (hard - easy) / (1 + exp(steepness * (x - midpoint))).

    A positive advantage is multiplied by w(solve rate) and any other by w(1 - solve rate).
    """

    easy: NonNegativeFloat = 0.4
    hard: NonNegativeFloat = 1.5
    midpoint: Annotated[float, Field(ge=0, le=1)] = 0.75
    steepness: NonNegativeFloat = 10.0

    def weight(self, rate: float) -> float:
        falling = (1 - math.tanh(self.steepness * (rate - self.midpoint) / 2)) / 2  # cannot overflow
        return self.easy + (self.hard - self.easy) * falling

    def apply(self, advantages: Sequence[float], solve_rate: float) -> list[float]:
        return [value * self.weight(solve_rate if value > 0 else 1 - solve_rate) for value in advantages]


class Centred(Advantage):
    """a = R - group mean, then by `scale`:

    - `none` (Dr. GRPO): a.
    - `group` (GRPO): a / (group std + 1e-6).
    - `batch` (DLER): (a - m) / sqrt(v + 1e-8), with m and v the mean and variance of a over the batch's
      tokens.

    A group of equal rewards gets exactly 0 and stays out of m and v. With `require_success`, so does a
    group with no correct response: there, a length reward would only favour one failure over another.
    `difficulty` weights come last, since any scaling after them would cancel them.
    """

    kind: ClassVar[str] = "centred"
    scale: Literal["none", "group", "batch"] = "group"
    require_success: bool = False
    difficulty: Annotated[DifficultyWeights | None, BeforeValidator(switch)] = None

    def compute(self, groups: Sequence[Group]) -> list[list[float]]:
        live = {index: group for index, group in enumerate(groups) if self._has_signal(group)}
        values = [self._centre(group.rewards) for group in live.values()]
        if self.scale == "batch" and live:
            values = _standardise_over_tokens(values, list(live.values()))
        found = dict(zip(live, values, strict=True))
        if self.difficulty:
            found = {i: self.difficulty.apply(row, groups[i].solve_rate) for i, row in found.items()}
        return [found.get(index, [0.0] * len(group.rollouts)) for index, group in enumerate(groups)]

    def _has_signal(self, group: Group) -> bool:
        return has_spread(group.rewards) and (group.successes > 0 or not self.require_success)

    def _centre(self, rewards: Sequence[float]) -> list[float]:
        mean = fmean(rewards)
        divisor = stdev(rewards) + 1e-6 if self.scale == "group" else 1.0
        return [(reward - mean) / divisor for reward in rewards]


def has_spread(rewards: Sequence[float]) -> bool:
    """Whether the rewards differ by more than the rounding of their sums."""
    return not math.isclose(min(rewards), max(rewards), rel_tol=1e-9, abs_tol=1e-12)


def _standardise_over_tokens(values: Sequence[Sequence[float]], groups: Sequence[Group]) -> list[list[float]]:
    weighted = [
        (rollout.tokens, value)
        for group, row in zip(groups, values, strict=True)
        for rollout, value in zip(group.rollouts, row, strict=True)
    ]
    total = sum(tokens for tokens, _ in weighted)
    mean = math.fsum(tokens * value for tokens, value in weighted) / total
    variance = math.fsum(tokens * (value - mean) ** 2 for tokens, value in weighted) / (total - 1)
    return [[(value - mean) / math.sqrt(variance + 1e-8) for value in row] for row in values]
