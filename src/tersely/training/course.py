"""The decisions of `shorten`: which limit to train under, when to go back, and when to stop."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from statistics import fmean
from typing import Any

from tersely.evaluation.prospects import Prospect
from tersely.evaluation.readiness import SCARCE

SURE = 0.95  # the chance of a pass at which nothing more is tried

_MUST_FIT = 0.4  # of the correct responses
_TIGHTEST_STEP = 0.7
_BACK_OFF = 1.4
_CLEAR_OF_A_FALL = 1.15
_MOST_FALLS = 3

Lengths = Sequence[tuple[int, bool]]  # each response's tokens, and whether it was correct


@dataclass(frozen=True)
class Check:
    """The model after `step`, trained under `limit`, and what was done about it."""

    step: int
    limit: int
    prospect: Prospect
    action: str


@dataclass
class Course:
    """The limit stays between `floor` and `ceiling`. `safe_step` is the latest whose accuracy held."""

    limit: int
    floor: int
    ceiling: int
    safe_step: int = 0
    safe_limit: int = 0
    finished: bool = False
    checks: list[Check] = field(default_factory=list)

    @classmethod
    def begin(cls, lengths: Lengths, cut: float, ceiling: int) -> "Course":
        """A model that keeps to the goal's mean length meets the goal, so no limit is tighter than that."""
        floor = min(ceiling, max(2, round((1 - cut) * fmean(tokens for tokens, _ in lengths))))
        return cls(min(ceiling, max(floor, _tightest_limit(lengths) or ceiling)), floor, ceiling)

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> "Course":
        checks = [Check(**check | {"prospect": Prospect(**check["prospect"])}) for check in state["checks"]]
        return cls(**{**state, "checks": checks})

    def state(self) -> dict[str, Any]:
        return asdict(self)

    @property
    def best(self) -> Check:
        return max(self.checks, key=lambda check: check.prospect.rank)

    @property
    def kept(self) -> list[Check]:
        """The best, and the shortest, whose merge may yet be better."""
        shortest = max(self.checks, key=lambda check: check.prospect.token_cut, default=None)
        return list(dict.fromkeys((self.best, shortest))) if shortest else []

    @property
    def worth_merging(self) -> list[Check]:
        """A merge trades length for accuracy, so it can help only where accuracy is the weaker half."""
        if self.best.prospect.chance >= SURE:
            return []
        return [
            check
            for check in self.kept
            if check.prospect.fell or check.prospect.accuracy_chance < check.prospect.cut_chance
        ]

    def advance(self, step: int, prospect: Prospect, lengths: Lengths, *, last: bool) -> Check:
        trained_under = self.limit
        if not prospect.fell:
            self.safe_step, self.safe_limit = step, self.limit
        if prospect.chance >= SURE:
            self.finished, action = True, "the goal is met"
        elif prospect.fell and sum(check.prospect.fell for check in self.checks) + 1 == _MOST_FALLS:
            self.finished, action = True, f"accuracy has fallen {_MOST_FALLS} times, so training ends"
        elif prospect.fell:
            self._back_off()
            action = f"accuracy fell, so it goes back to step {self.safe_step}, with a limit of {self.limit}"
        else:
            if prospect.cut_chance < SURE:
                self._tighten(lengths)
            action = f"the limit {'stays at' if self.limit == trained_under else 'tightens to'} {self.limit}"
        if last and not self.finished:
            action = "the budget is spent"
        self.checks.append(Check(step, trained_under, prospect, action))
        return self.checks[-1]

    def _tighten(self, lengths: Lengths) -> None:
        tightest = _tightest_limit(lengths) or self.limit
        self.limit = min(self.limit, max(self.floor, tightest, round(_TIGHTEST_STEP * self.limit)))

    def _back_off(self) -> None:
        self.floor = min(self.ceiling, math.ceil(_CLEAR_OF_A_FALL * self.limit))
        looser = self.safe_limit if self.safe_limit >= self.floor else math.ceil(_BACK_OFF * self.limit)
        self.limit = min(self.ceiling, looser)


def _tightest_limit(lengths: Lengths) -> int | None:
    """The least under which enough responses earn a reward to learn from. None if none is correct."""
    correct = sorted(tokens for tokens, right in lengths if right)
    needed = math.ceil(max(_MUST_FIT * len(correct), 2 * SCARCE * len(lengths)))
    return correct[min(needed, len(correct)) - 1] if correct else None
