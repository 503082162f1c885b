"""The decisions of `shorten`: which limit to train under, when to go back, and when to stop."""

import math
from dataclasses import dataclass, field
from statistics import fmean

from tersely.config.schema import Goal
from tersely.evaluation.readiness import Lengths, tightest_limit
from tersely.verdict.proof import Candidate, Forecast

SURE = 0.95  # the chance of a pass at which nothing more is tried

_TIGHTEST_STEP = 0.7
_BACK_OFF = 1.4
_CLEAR_OF_A_FALL = 1.15
_MOST_FALLS = 3


@dataclass
class ControllerState:
    """The controller's state makes every decision of `shorten`, and does no I/O.

    The token limit, `limit`, stays between `floor` and `ceiling`. `safe_step` is the latest step whose
    accuracy held.
    """

    limit: int
    floor: int
    ceiling: int
    safe_step: int = 0
    safe_limit: int = 0
    finished: bool = False
    candidates: list[Candidate] = field(default_factory=list)

    @classmethod
    def begin(cls, lengths: Lengths, wanted_length: float, ceiling: int) -> "ControllerState":
        """Choose the first token limit. No limit is tighter than the goal's mean length."""
        floor = min(ceiling, max(2, round(wanted_length)))
        return cls(min(ceiling, max(floor, tightest_limit(lengths) or ceiling)), floor, ceiling)

    @property
    def best(self) -> Candidate:
        return max(self.candidates, key=lambda candidate: candidate.forecast.rank)

    @property
    def kept(self) -> list[Candidate]:
        """The candidates to keep on disk: the best, and the shortest, whose merge may yet be better."""
        shortest = max(self.candidates, key=lambda candidate: candidate.forecast.token_cut, default=None)
        return list(dict.fromkeys((self.best, shortest))) if shortest else []

    @property
    def worth_merging(self) -> list[Candidate]:
        """The candidates whose main risk is accuracy, which a merge with the original may win back."""
        if self.best.forecast.chance >= SURE:
            return []
        return [
            one
            for one in self.kept
            if one.forecast.fell or one.forecast.accuracy_chance < one.forecast.cut_chance
        ]

    def advance(self, step: int, forecast: Forecast, lengths: Lengths, *, last: bool) -> Candidate:
        """Record a validation, and decide whether to tighten, stay, go back or stop."""
        trained_under = self.limit
        if not forecast.fell:
            self.safe_step, self.safe_limit = step, self.limit
        if forecast.chance >= SURE:
            self.finished, action = True, "the goal is met"
        elif forecast.fell and sum(one.forecast.fell for one in self.candidates) + 1 == _MOST_FALLS:
            self.finished = True
            action = f"{forecast.measure} has fallen {_MOST_FALLS} times, so training ends"
        elif forecast.fell:
            self._back_off()
            back = f"goes back to step {self.safe_step}, with a limit of {self.limit}"
            action = f"{forecast.measure} fell, so it {back}"
        else:
            if forecast.cut_chance < SURE:
                self._tighten(lengths)
            action = f"the limit {'stays at' if self.limit == trained_under else 'tightens to'} {self.limit}"
        if last and not self.finished:
            action = "the budget is spent"
        self.candidates.append(Candidate(step, trained_under, forecast, action))
        return self.candidates[-1]

    def _tighten(self, lengths: Lengths) -> None:
        tightest = tightest_limit(lengths) or self.limit
        self.limit = min(self.limit, max(self.floor, tightest, round(_TIGHTEST_STEP * self.limit)))

    def _back_off(self) -> None:
        self.floor = min(self.ceiling, math.ceil(_CLEAR_OF_A_FALL * self.limit))
        looser = self.safe_limit if self.safe_limit >= self.floor else math.ceil(_BACK_OFF * self.limit)
        self.limit = min(self.ceiling, looser)


def first_limit(lengths: Lengths, goal: Goal, ceiling: int) -> int:
    """Give the token limit under which an original with these responses begins its training."""
    wanted = (1 - goal.cut / 100) * fmean(tokens for tokens, _ in lengths)
    return ControllerState.begin(lengths, wanted, ceiling).limit
