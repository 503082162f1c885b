"""Slot 3: what a response earns. The named rewards of a config are weighted and summed."""

import math
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Annotated, ClassVar

from pydantic import Field

from tersely.errors import InputError
from tersely.methods.part import Part
from tersely.methods.workbench import Workbench
from tersely.types import Group


class Reward(Part):
    """A reward with `advice_if_constant` is reported when it gives every response the same."""

    advice_if_constant: ClassVar[str] = ""
    weight: float = 1.0

    @abstractmethod
    def score(self, group: Group) -> Sequence[float | None]:
        """One value a response. None or NaN means that the reward does not apply to it."""

    def score_all(self, groups: Sequence[Group], workbench: Workbench) -> Sequence[Sequence[float | None]]:
        """Override this to batch calls to a model across groups, or to count metrics."""
        return [self.score(group) for group in groups]


class Correct(Reward):
    """1 if the response finished and is right, else 0."""

    kind: ClassVar[str] = "correct"

    def score(self, group: Group) -> list[float]:
        return [float(rollout.correct) for rollout in group.rollouts]


class Overlong(Reward):
    """DAPO's soft penalty (arXiv 2503.14476): from 0 to -1, linearly, over the last `share` of the limit."""

    kind: ClassVar[str] = "overlong"
    share: Annotated[float, Field(gt=0, le=1)] = 0.2

    def score(self, group: Group) -> list[float]:
        ramp = self.share * group.limit
        return [min(0.0, (group.limit - rollout.tokens) / ramp - 1) for rollout in group.rollouts]


def score_groups(groups: Sequence[Group], rewards: Mapping[str, Reward], workbench: Workbench) -> list[Group]:
    terms: list[dict[str, tuple[float, ...]]] = [{} for _ in groups]
    for name, reward in rewards.items():
        for own, group, values in zip(terms, groups, reward.score_all(groups, workbench), strict=True):
            own[name] = tuple(reward.weight * value for value in _complete(name, values, group))
    return [replace(group, terms=own) for group, own in zip(groups, terms, strict=True)]


def _complete(name: str, returned: Sequence[float | None], group: Group) -> list[float]:
    """A missing value becomes the mean of the others, so it neither helps nor hurts its response."""
    try:
        values = [math.nan if value is None else float(value) for value in returned]
    except (TypeError, ValueError):
        values = []
    if len(values) != len(group.rollouts) or any(map(math.isinf, values)):
        raise InputError(
            f"The reward '{name}' returned {returned!r:.80} for {len(group.rollouts)} responses. "
            "Return a list with one finite number, or None, for each."
        )
    neutral = fmean([value for value in values if not math.isnan(value)] or [0.0])
    return [neutral if math.isnan(value) else value for value in values]
