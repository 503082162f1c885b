"""The decisions of `shorten`: the token limit, the learning rate, when to go back, and when to stop."""

import math
from dataclasses import dataclass, field
from statistics import fmean

from tersely.evaluation.readiness import Lengths, tightest_limit
from tersely.verdict.proof import SURE, Candidate, Ending, Forecast

_TIGHTEST_STEP = 0.7
_BACK_OFF = 1.4
_CLEAR_OF_A_FALL = 1.15
_SLOW_DOWN = 3  # the learning rate is divided by this
_FAR_TOO_FAST = 10  # or by this, if it has not held through a single validation
_MOST_FALLS = 5
_PATIENCE = 3  # validations, after which length counts as stalled, or a raised floor starts to come down
_SAME_LENGTH = 1.03  # lengths within this factor count as equal
_REACHED = 0.1  # of the responses are longer than a limit that has an effect


@dataclass
class ControllerState:
    """The controller's state makes every decision of `shorten`, and does no I/O.

    Attributes:
        limit: The token limit, which stays between `floor` and `ceiling`.
        floor: It rises after a fall, and comes down to `lowest_floor` again while accuracy holds.
        safe_step: The latest step whose accuracy was not in doubt, which was trained under `safe_limit`.
        lr_scale: The factor on the learning rate.
        recipe: The place of the present recipe among the run's.
        trend_start: The number of candidates from before the last change of recipe or cooling.
        cooled: Whether the learning rate has been lowered to win accuracy back, after length stalled.
    """

    limit: int
    floor: int
    ceiling: int
    lowest_floor: int = 0
    safe_step: int = 0
    safe_limit: int = 0
    lr_scale: float = 1.0
    recipe: int = 0
    trend_start: int = 0
    cooled: bool = False
    finished: bool = False
    ending: Ending = "budget"
    candidates: list[Candidate] = field(default_factory=list)

    @classmethod
    def begin(cls, lengths: Lengths, wanted_length: float, ceiling: int) -> "ControllerState":
        """Choose the first token limit. No limit is tighter than the goal's mean length."""
        floor = min(ceiling, max(2, round(wanted_length)))
        return cls(min(ceiling, max(floor, tightest_limit(lengths) or ceiling)), floor, ceiling, floor)

    @property
    def best(self) -> Candidate:
        """The candidate of the highest rank. Of about equal lengths the latest wins, and not the luckiest."""
        best = max(self.candidates, key=lambda candidate: candidate.forecast.rank)
        if not best.forecast.is_sound or best.forecast.short_enough:
            return best
        most = _SAME_LENGTH * _length(best.forecast)
        return [one for one in self.candidates if one.forecast.is_sound and _length(one.forecast) <= most][-1]

    @property
    def kept(self) -> list[Candidate]:
        """The candidates to keep on disk: the best, and the shortest, whose merge may yet be better."""
        shortest = max(self.candidates, key=lambda candidate: candidate.forecast.token_cut, default=None)
        return list(dict.fromkeys((self.best, shortest))) if shortest else []

    @property
    def worth_merging(self) -> list[Candidate]:
        """The candidates whose main risk is accuracy, which a merge with the original may win back."""

        def is_at_risk(forecast: Forecast) -> bool:
            weaker = forecast.accuracy_chance < forecast.cut_chance and not forecast.holds
            return weaker or not forecast.is_sound

        return (
            []
            if self.best.forecast.meets_the_goal
            else [one for one in self.kept if is_at_risk(one.forecast)]
        )

    def needs_second_look(self, forecast: Forecast, *, last: bool) -> bool:
        """Tell whether this validation would send training back, end it, or win on its accuracy."""
        wins = forecast.short_enough and not (self.candidates and forecast.rank <= self.best.forecast.rank)
        return forecast.fell or last or wins or self._stalls(forecast)

    def advance(
        self, step: int, forecast: Forecast, lengths: Lengths, *, last: bool, more_recipes: bool = False
    ) -> Candidate:
        """Record a validation, and decide whether to tighten, stay, go back or stop."""
        trained_under, measure = self.limit, forecast.measure
        if forecast.is_sound:
            self.safe_step, self.safe_limit = step, self.limit
        if forecast.meets_the_goal:
            action = self._end("met", "the goal is met")
        elif forecast.fell and sum(one.forecast.fell for one in self.candidates) + 1 >= _MOST_FALLS:
            action = self._end("fell", f"{measure} has fallen {_MOST_FALLS} times, so training ends")
        elif forecast.fell:
            action = (
                f"{measure} fell, so it goes back to step {self.safe_step}, {self._treat(forecast, lengths)}"
            )
        elif self._stalls(forecast) and more_recipes:
            self.recipe, self.trend_start = self.recipe + 1, len(self.candidates)
            action = "length has stopped falling, so the next recipe takes over"
        elif self._stalls(forecast) and not self.cooled and self._lies_below_the_original(forecast):
            self.lr_scale, self.trend_start, self.cooled = (
                self.lr_scale / _SLOW_DOWN,
                len(self.candidates),
                True,
            )
            action = (
                f"length has stopped falling, so it goes on at a lower learning rate, to win {measure} back"
            )
        elif self._stalls(forecast):
            action = self._end("stalled", "length has stopped falling, so training ends")
        elif forecast.doubted:
            action = f"{measure} is in doubt, so the limit stays at {self.limit}"
        else:
            self._tighten(forecast, lengths)
            action = f"the limit {'stays at' if self.limit == trained_under else 'tightens to'} {self.limit}"
        if last and not self.finished:
            action = "the budget is spent"
        self.candidates.append(Candidate(step, trained_under, forecast, action))
        return self.candidates[-1]

    def _end(self, ending: Ending, action: str) -> str:
        self.finished, self.ending = True, ending
        return action

    def _stalls(self, forecast: Forecast) -> bool:
        forecasts = [*(one.forecast for one in self.candidates[self.trend_start :]), forecast]
        lengths = [_length(one) for one in forecasts if not one.fell]
        earlier, recent = lengths[:-_PATIENCE], lengths[-_PATIENCE:]
        return bool(earlier) and _SAME_LENGTH * min(recent) > min(earlier)

    def _lies_below_the_original(self, forecast: Forecast) -> bool:
        """Tell whether the latest validations average a loss, even one too small to count as a fall."""
        recent = [*(one.forecast for one in self.candidates if not one.forecast.fell), forecast][-_PATIENCE:]
        return fmean(one.accuracy_change for one in recent) < 0

    def _tighten(self, forecast: Forecast, lengths: Lengths) -> None:
        if not any(one.forecast.fell for one in self.candidates[-_PATIENCE:]):
            self.floor = max(self.lowest_floor or self.floor, round(self.floor / _CLEAR_OF_A_FALL))
        if forecast.cut_chance < SURE:
            tightest = tightest_limit(lengths) or self.limit
            self.limit = min(self.limit, max(self.floor, tightest, round(_TIGHTEST_STEP * self.limit)))

    def _treat(self, forecast: Forecast, lengths: Lengths) -> str:
        """Loosen the limit if it can have caused a fall, and otherwise lower the learning rate.

        It can if responses reach it, they got shorter, and this learning rate held at the last validation.
        """
        held = next((one.forecast for one in self.candidates[-1:] if one.forecast.is_sound), None)
        reached = (
            fmean(tokens > self.limit for tokens, _ in lengths) >= _REACHED and self.limit < self.ceiling
        )
        if not (reached and held and _SAME_LENGTH * _length(forecast) < _length(held)):
            self.lr_scale /= _SLOW_DOWN if self.safe_step else _FAR_TOO_FAST
            return f"at {self.lr_scale:.2g} times the first learning rate"
        self.floor = min(self.ceiling, math.ceil(_CLEAR_OF_A_FALL * self.limit))
        looser = self.safe_limit if self.safe_limit >= self.floor else math.ceil(_BACK_OFF * self.limit)
        self.limit = min(self.ceiling, looser)
        return f"with a limit of {self.limit}"


def wanted_length(original_length: float, cut: float | None) -> float:
    """Give the mean length that a goal asks for. Without a cut, the shorter the better."""
    return 0 if cut is None else (1 - cut / 100) * original_length


def first_limit(lengths: Lengths, cut: float | None, ceiling: int) -> int:
    """Give the token limit under which an original with these responses begins its training."""
    wanted = wanted_length(fmean(tokens for tokens, _ in lengths), cut)
    return ControllerState.begin(lengths, wanted, ceiling).limit


def _length(forecast: Forecast) -> float:
    return 1 - forecast.token_cut
