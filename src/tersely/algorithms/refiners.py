"""Slot 2: replacing some of the sampled responses with better ones."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import ClassVar

from tersely.algorithms.workbench import Workbench
from tersely.core.values import Group
from tersely.plugins.registry import Part


class Refiner(Part):
    """The base class of refiners, which may replace sampled responses with better ones."""

    @abstractmethod
    def refine(self, groups: Sequence[Group], workbench: Workbench) -> Sequence[Group]:
        """Return the same groups, in order and of the same size. A new response has the origin `refined`."""


class NoRefiner(Refiner):
    """This refiner leaves the responses as they were sampled."""

    kind: ClassVar[str] = "none"

    def refine(self, groups: Sequence[Group], workbench: Workbench) -> Sequence[Group]:
        return groups
