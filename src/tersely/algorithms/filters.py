"""Slot 4: which groups are trained on. The step samples more problems in place of the others."""

from abc import abstractmethod
from typing import ClassVar

from tersely.algorithms.advantages import has_spread
from tersely.core.values import Group
from tersely.plugins.registry import Part


class Filter(Part):
    """The base class of filters, which choose the groups that a step trains on."""

    @abstractmethod
    def keep(self, group: Group) -> bool:
        """Tell whether to train on a group. It has its rewards by now."""


class KeepAll(Filter):
    """This filter keeps every group."""

    kind: ClassVar[str] = "all"

    def keep(self, group: Group) -> bool:
        return True


class MixedOutcomes(Filter):
    """Dynamic sampling (DAPO, DLER) drops groups that are all right or all wrong, whatever their rewards."""

    kind: ClassVar[str] = "mixed"

    def keep(self, group: Group) -> bool:
        return 0 < group.successes < len(group.rollouts)


class Informative(Filter):
    """This filter keeps groups with a correct response and unequal rewards.

    `mixed` would drop the all-correct groups, where a length reward does its work, and a test of the rewards
    alone would pass all-wrong groups that differ only in style.
    """

    kind: ClassVar[str] = "informative"

    def keep(self, group: Group) -> bool:
        return group.successes > 0 and has_spread(group.rewards)
