"""What a test can show of a model that is as good as the original on every problem."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist, fmean, variance

from tersely.config.schema import Goal
from tersely.evaluation.intervals import least_reach


@dataclass(frozen=True)
class Power:
    """What a test can prove of a model that is exactly as accurate as the original.

    Attributes:
        reach: How far below the measured change the lower end of its interval lies.
        chance: How often such a model would pass on accuracy.
        problems_needed: The test that brings `reach` within the goal, or None if the goal allows no loss.
    """

    reach: float
    chance: float
    problems_needed: int | None


def power_of(outcomes: Sequence[Sequence[bool]], problems: int, samples: int, goal: Goal) -> Power:
    """Judge a test of this size by the original's `outcomes` on other problems, several for each."""
    spread = fmean(variance(map(float, own)) for own in outcomes) if len(outcomes[0]) > 1 else 0.0
    noise, allowed = 2 * spread / samples, goal.max_loss / 100
    reach = least_reach(noise, problems)
    chance = NormalDist().cdf((allowed - reach) / max(math.sqrt(noise / problems), 1e-9))
    needed = 1 + bisect_left(range(1, 10**9), True, key=lambda count: least_reach(noise, count) <= allowed)
    return Power(reach, chance, needed if allowed > 0 else None)
