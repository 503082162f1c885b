"""Slot 1: how many tokens a group's responses may have."""

from abc import abstractmethod
from bisect import bisect_right
from itertools import pairwise
from typing import Annotated, ClassVar, Self

from pydantic import Field, model_validator

from tersely.core.values import Group
from tersely.plugins.registry import Part

Share = Annotated[float, Field(gt=0, le=1)]


class Limit(Part):
    """The base class of the parts that give each group its own token limit."""

    @abstractmethod
    def tokens(self, group: Group) -> int:
        """Return the group's token limit, at most the `group.limit` that it was sampled to."""


class FixedLimit(Limit):
    """Every group's token limit is `max_tokens`. A tight one is DLER's length penalty (arXiv 2510.15110)."""

    kind: ClassVar[str] = "fixed"

    def tokens(self, group: Group) -> int:
        return group.limit


class LimitBySolveRate(Limit):
    """Difficulty-aware DLER (arXiv 2510.15110) tightens the token limit of a problem that is often solved.

    The solve rate is measured at `max_tokens`, on the same responses. The paper leaves that choice open.

    Attributes:
        thresholds: The solve rates, from low to high, at which a group moves to the next tier.
        shares: Each tier's token limit, as a share of `max_tokens`. There is one more than there are
            thresholds.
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
