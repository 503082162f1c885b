"""The batch that one step builds, round by round."""

import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from tersely.core.values import Group


@dataclass
class Batch:
    """The groups that one step sampled, and those that it trains on.

    Attributes:
        size: The number of groups to keep.
        token_limit: The token limit that the groups were sampled to.
        counts: The metrics that the parts counted.
        sampled: Every group as first sampled, before any tighter limit or refinement.
        scored: The same groups after those, with their rewards.
        passed: The indices of the scored groups that passed the filter.
        seconds: The time that each stage took.
    """

    size: int
    token_limit: int
    counts: Counter[str]
    sampled: list[Group] = field(default_factory=list)
    scored: list[Group] = field(default_factory=list)
    passed: list[int] = field(default_factory=list)
    seconds: dict[str, float] = field(default_factory=dict)

    @property
    def kept(self) -> list[Group]:
        """The groups to train on: the first `size` that passed the filter."""
        return [self.scored[index] for index in self.passed[: self.size]]

    @property
    def missing(self) -> int:
        return max(0, self.size - len(self.passed))

    def add(self, sampled: Sequence[Group], scored: Sequence[Group], passes: Sequence[bool]) -> None:
        self.passed += [index for index, keep in enumerate(passes, len(self.scored)) if keep]
        self.sampled += sampled
        self.scored += scored

    @contextmanager
    def timing(self, stage: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.seconds[stage] = self.seconds.get(stage, 0.0) + time.perf_counter() - start
