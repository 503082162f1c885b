"""Rewards for correctness and length at once. Each takes the place of the reward `correct`."""

import math
from statistics import fmean, stdev
from typing import ClassVar

from pydantic import NonNegativeFloat, NonPositiveFloat, PositiveFloat, PositiveInt

from tersely.errors import InputError
from tersely.methods.repetition import repeats_itself
from tersely.methods.rewards import Reward
from tersely.types import Group, Plan, Rollout


class RelativeLength(Reward):
    """GRPO-LEAD (arXiv 2504.09696): exp(-alpha * z) if correct, else `wrong`.

    z standardises the response's length over the group's correct responses. The other options come from the
    authors' code. A response with no answer earns `no_answer`, or `repetition` if it also loops. While the
    three shortest responses average `free_tokens` or fewer, length is ignored.
    """

    kind: ClassVar[str] = "lead"
    alpha: NonNegativeFloat = 0.05
    wrong: NonPositiveFloat = -1.0
    no_answer: NonPositiveFloat | None = None
    repetition: NonPositiveFloat | None = None
    free_tokens: PositiveInt | None = None

    def score(self, group: Group) -> list[float]:
        lengths = [rollout.tokens for rollout in group.rollouts if rollout.correct]
        mean = fmean(lengths or [0])
        slope = 0.0 if len(lengths) < 2 or self._is_short(group) else self.alpha / (stdev(lengths) + 1e-6)
        return [
            math.exp(-slope * (rollout.tokens - mean)) if rollout.correct else self._penalty(rollout)
            for rollout in group.rollouts
        ]

    def _is_short(self, group: Group) -> bool:
        return fmean(sorted(rollout.tokens for rollout in group.rollouts)[:3]) <= (self.free_tokens or 0)

    def _penalty(self, rollout: Rollout) -> float:
        if rollout.grade.status not in ("no_answer", "cut_off"):
            return self.wrong
        if self.repetition is not None and repeats_itself(rollout.text):
            return self.repetition
        return self.wrong if self.no_answer is None else self.no_answer


class Cosine(Reward):
    """With c = (1 + cos(pi * min(n/L, 1))) / 2: 0.5 + 0.5c if correct, else -0.5 - 0.5c.

    L is `target`, or the group's limit. As compared in DLER (arXiv 2510.15110).
    """

    kind: ClassVar[str] = "cosine"
    target: PositiveInt | None = None

    def score(self, group: Group) -> list[float]:
        def size(tokens: int) -> float:
            return 0.75 + 0.25 * math.cos(math.pi * min(tokens / (self.target or group.limit), 1))

        return [size(rollout.tokens) * (1 if rollout.correct else -1) for rollout in group.rollouts]


class _BelowTheLimit(Reward):
    """A reward around a length L: `target`, or half the group's limit."""

    target: PositiveInt | None = None

    def check(self, plan: Plan) -> None:
        if self.target is not None and self.target >= plan.max_tokens:
            raise InputError(
                f"The reward '{self.kind}' has a target of {self.target} tokens, which no response can pass "
                f"under a limit of {plan.max_tokens}. Lower its target, or raise --max-tokens."
            )

    def _target(self, group: Group) -> float:
        return self.target or group.limit / 2


class L1Max(_BelowTheLimit):
    """clip(0.5 + slope * (L - n), 0, 1) if correct, else 0. As compared in DLER (arXiv 2510.15110).

    The slope is 0.0003 at L = 4,000, and by default scales with 1/L.
    """

    kind: ClassVar[str] = "l1-max"
    slope: PositiveFloat | None = None

    def score(self, group: Group) -> list[float]:
        target = self._target(group)
        slope = self.slope or 0.0003 * 4000 / target
        return [r.correct * min(max(0.5 + slope * (target - r.tokens), 0.0), 1.0) for r in group.rollouts]


class Laser(_BelowTheLimit):
    """1 if correct, plus 0.5 if also n <= L; else -0.5. As compared in DLER (arXiv 2510.15110)."""

    kind: ClassVar[str] = "laser"

    def score(self, group: Group) -> list[float]:
        return [1 + 0.5 * (r.tokens <= self._target(group)) if r.correct else -0.5 for r in group.rollouts]
