"""Slot 1: how many tokens a group's responses may have."""

from abc import abstractmethod
from bisect import bisect_right
from itertools import pairwise
from typing import Annotated, ClassVar, Self

from pydantic import Field, model_validator

from tersely.methods.part import Part
from tersely.types import Group

Share = Annotated[float, Field(gt=0, le=1)]


class Limit(Part):
    @abstractmethod
    def tokens(self, group: Group) -> int:
        """At most `group.limit`, to which the group was sampled. Longer responses are cut off here."""


class FixedLimit(Limit):
    """`max_tokens` for every group. A tight one is DLER's length penalty (arXiv 2510.15110)."""

    kind: ClassVar[str] = "fixed"

    def tokens(self, group: Group) -> int:
        return group.limit


class LimitBySolveRate(Limit):
    """Difficulty-aware DLER (arXiv 2510.15110): the more often a problem is solved, the tighter its limit.

    A group gets the first of `shares` of `max_tokens`, and the next one for each threshold that its solve
    rate reaches. The rate is measured at `max_tokens`, on the same responses, which the paper leaves open.
    """

    kind: ClassVar[str] = "by-solve-rate"
    thresholds: tuple[Share, ...] = (0.5,)
    shares: tuple[Share, ...] = (1.0, 0.5)

    @model_validator(mode="after")
    def _check_tiers(self) -> Self:
        if len(self.shares) != len(self.thresholds) + 1:
            raise ValueError(
                f"{len(self.thresholds)} thresholds make {len(self.thresholds) + 1} tiers, but there are "
                f"{len(self.shares)} shares. Give one share a tier."
            )
        if any(lower >= higher for lower, higher in pairwise(self.thresholds)):
            raise ValueError("the thresholds are out of order. List them from low to high.")
        return self

    def tokens(self, group: Group) -> int:
        return round(group.limit * self.shares[bisect_right(self.thresholds, group.solve_rate)])
