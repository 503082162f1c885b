"""Slot 4: which groups are trained on. The step samples more problems in place of the others."""

from abc import abstractmethod
from typing import ClassVar

from tersely.methods.advantages import has_spread
from tersely.methods.part import Part
from tersely.types import Group


class Filter(Part):
    @abstractmethod
    def keep(self, group: Group) -> bool:
        """Called once the group has its rewards."""


class KeepAll(Filter):
    """Trains on every group."""

    kind: ClassVar[str] = "all"

    def keep(self, group: Group) -> bool:
        return True


class MixedOutcomes(Filter):
    """Dynamic sampling (DAPO, DLER): drops groups that are all right or all wrong, whatever their rewards."""

    kind: ClassVar[str] = "mixed"

    def keep(self, group: Group) -> bool:
        return 0 < group.successes < len(group.rollouts)


class Informative(Filter):
    """Keeps groups with a correct response and unequal rewards.

    `mixed` would drop the all-correct groups, where a length reward does its work, and a test of the rewards
    alone would pass all-wrong groups that differ only in style.
    """

    kind: ClassVar[str] = "informative"

    def keep(self, group: Group) -> bool:
        return group.successes > 0 and has_spread(group.rewards)
