"""Slot 1: how many tokens a group's responses may have."""

from abc import abstractmethod
from typing import ClassVar

from tersely.methods.part import Part
from tersely.types import Group


class Limit(Part):
    @abstractmethod
    def tokens(self, group: Group) -> int:
        """At most `group.limit`, to which the group was sampled. Longer responses are cut off here."""


class FixedLimit(Limit):
    """`max_tokens` for every group. A tight one is DLER's length penalty (arXiv 2510.15110)."""

    kind: ClassVar[str] = "fixed"

    def tokens(self, group: Group) -> int:
        return group.limit
