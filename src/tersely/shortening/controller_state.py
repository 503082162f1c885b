"""The decisions of `shorten`: which limit to train under, when to go back, and when to stop."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from statistics import fmean
from typing import Any

from tersely.evaluation.readiness import Lengths, tightest_limit
from tersely.shortening.forecast import Forecast

SURE = 0.95  # the chance of a pass at which nothing more is tried

_TIGHTEST_STEP = 0.7
_BACK_OFF = 1.4
_CLEAR_OF_A_FALL = 1.15
_MOST_FALLS = 3


@dataclass(frozen=True)
class Candidate:
    """The model after `step`, trained under the token limit `limit`, and what was done about it."""

    step: int
    limit: int
    forecast: Forecast
    action: str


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
    def begin(cls, lengths: Lengths, cut: float, ceiling: int) -> "ControllerState":
        """Choose the first token limit. None is ever tighter than the mean length that the goal asks for."""
        floor = min(ceiling, max(2, round((1 - cut) * fmean(tokens for tokens, _ in lengths))))
        return cls(min(ceiling, max(floor, tightest_limit(lengths) or ceiling)), floor, ceiling)

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> "ControllerState":
        found = [
            Candidate(c["step"], c["limit"], Forecast(**c["prospect"]), c["action"]) for c in record["checks"]
        ]
        return cls(**{key: value for key, value in record.items() if key != "checks"}, candidates=found)

    def record(self) -> dict[str, Any]:
        """Return the state under the keys that checkpoints and search.json store it by."""
        record = asdict(self)
        record["checks"] = [{"prospect": one.pop("forecast"), **one} for one in record.pop("candidates")]
        return record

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
        """The kept candidates whose accuracy is the weaker half, since a merge trades length for accuracy."""
        if self.best.forecast.chance >= SURE:
            return []
        return [
            candidate
            for candidate in self.kept
            if candidate.forecast.fell or candidate.forecast.accuracy_chance < candidate.forecast.cut_chance
        ]

    def advance(self, step: int, forecast: Forecast, lengths: Lengths, *, last: bool) -> Candidate:
        """Record a validation, and decide whether to tighten, stay, go back or stop."""
        trained_under = self.limit
        if not forecast.fell:
            self.safe_step, self.safe_limit = step, self.limit
        if forecast.chance >= SURE:
            self.finished, action = True, "the goal is met"
        elif (
            forecast.fell and sum(candidate.forecast.fell for candidate in self.candidates) + 1 == _MOST_FALLS
        ):
            self.finished, action = (
                True,
                f"{forecast.measure} has fallen {_MOST_FALLS} times, so training ends",
            )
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
