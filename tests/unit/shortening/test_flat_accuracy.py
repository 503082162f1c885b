"""Simulated runs of a model whose accuracy stays at 85%, which is where noise can mislead `shorten`."""

from itertools import product

import numpy as np

from tersely.evaluation import intervals
from tersely.shortening.controller_state import ControllerState
from tersely.shortening.forecast import judge_shortfall, shortfall
from tersely.verdict.power import MOST_SAMPLES, Noise, Size
from tersely.verdict.proof import Forecast

TRIALS, VALIDATIONS = 200, 20
RATES = {
    "alike": lambda random, count: np.full(count, 0.85),
    "mixed": lambda random, count: random.beta(0.85, 0.15, count),
}


def simulate(rows, rates, random):
    """Return a run's margin, whether it went back, and whether an equal and a worse model would pass."""
    validation, pool = rates(random, min(rows // 8, 100)), rates(random, rows // 2)

    def outcomes(own, samples):
        return random.random((len(own), samples)) < own[:, None]

    original, again = outcomes(validation, 2), outcomes(validation, 4)
    noise, largest = Noise.of_equals(np.c_[original, again].tolist()), Size(len(pool), MOST_SAMPLES)
    margin = noise.margin(largest) / 100

    def look(baseline, step, second_look=False):
        samples = baseline.shape[1]
        errors = shortfall(baseline.mean(1), outcomes(validation, samples).mean(1), (samples, samples))
        fell, doubted = judge_shortfall(errors, second_look=second_look)
        cut = min(0.75, 0.75 * step / (VALIDATIONS - 3))
        return Forecast(0.0, cut, 0.5, 0.0, fell, short_enough=False, doubted=doubted)

    state = ControllerState(limit=100, floor=2, ceiling=200)
    while not state.finished:
        forecast = look(original, step := len(state.candidates) + 1)
        if state.needs_second_look(forecast, last=False):
            forecast = look(again, step, second_look=True)
        state.advance(step, forecast, [(50, True)], last=False)

    size = noise.cheapest(Size(200, 1), largest, margin, overhead=0.8)
    tested = pool[: size.problems]
    before, lost = outcomes(tested, size.samples).mean(1), 1.001 * margin / 0.85
    models = tested, tested * (1 - lost), tested * (random.random(len(tested)) >= lost)
    lows = (
        intervals.one_of_several_changes(before, outcomes(own, size.samples).mean(1), 1).low for own in models
    )
    return margin, any(one.forecast.fell for one in state.candidates), *(low >= -margin for low in lows)


def test_an_equal_model_passes_noise_sends_few_back_and_a_worse_one_fails(monkeypatch):
    monkeypatch.setattr(intervals, "RESAMPLES", 1000)
    false_passes = []
    for rows, rates in product((500, 2000, 7000), RATES):
        random = np.random.default_rng(rows)
        runs = [simulate(rows, RATES[rates], random) for _ in range(TRIALS)]
        margin, went_back, equal, *worse = np.mean(runs, axis=0)
        print(f"{rows} {rates}: margin {margin:.1%}, back {went_back:.1%}, equal {equal:.1%}, worse {worse}")
        assert equal >= 0.75, (rows, rates)
        assert went_back < 0.05, (rows, rates)
        false_passes += worse
    assert np.mean(false_passes) <= 0.03  # one size alone has too few trials to tell 3% from the nominal 2.5%


def test_the_margin_shrinks_with_the_data_and_ends_at_five():
    assert [Noise(0.1, 0.02).margin(Size(count, 16)) for count in (20, 500, 2000, 20_000)] == [5, 3, 2, 1]


def test_problems_that_cost_a_vote_are_traded_for_samples():
    noise, sizes = Noise(0.2, 0.005), (Size(200, 1), Size(50_000, 16))
    plain, voted = (noise.cheapest(*sizes, 0.02, overhead) for overhead in (0, 8))
    assert voted.samples > plain.samples
    assert voted.problems < plain.problems
