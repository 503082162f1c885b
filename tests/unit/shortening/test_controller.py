import json
from collections import defaultdict
from dataclasses import asdict, replace
from itertools import pairwise

import pytest
from pydantic import TypeAdapter
from support import store_evaluation

from tersely.config.schema import Goal, TrainConfig
from tersely.evaluation.stored import StoredEvaluation
from tersely.shortening.controller_state import ControllerState
from tersely.shortening.forecast import Forecaster
from tersely.trainer.diagnosis import diagnose
from tersely.verdict.proof import Forecast

HOLDS = Forecast(0.0, 0.3, 0.6, 0.0, fell=False, short_enough=False)
MEETS = Forecast(0.1, 0.8, 0.99, 0.99, fell=False, short_enough=True)
FALLS = Forecast(-0.2, 0.9, 0.0, 1.0, fell=True, short_enough=True)


def lengths(*correct, wrong=10):
    return [(tokens, True) for tokens in correct] + [(200, False)] * wrong


def test_the_limit_tightens_only_as_far_as_correct_responses_fit():
    state = ControllerState.begin(lengths(*range(110, 210, 10)), 53.25, ceiling=1000)
    assert (state.limit, state.floor) == (140, 53)
    limits = []
    for correct in ([130] * 10, [], [10] * 10, [10] * 10, [10] * 10):
        state.advance(len(limits) + 1, HOLDS, lengths(*correct), last=False)
        limits.append(state.limit)
    assert limits == [130, 130, 91, 64, 53]
    assert ControllerState.begin(lengths(*range(10, 50, 10), wrong=96), 19, 1000).limit == 40
    assert ControllerState.begin(lengths(), 60, ceiling=150).limit == 150


def test_a_limit_that_failed_is_never_tried_again_and_three_falls_end_it():
    state = ControllerState(limit=100, floor=10, ceiling=150)
    limits = []
    for step, forecast in enumerate((HOLDS, FALLS, HOLDS, FALLS, FALLS), 1):
        assert not state.finished
        state.advance(step, forecast, lengths(5), last=False)
        limits.append(state.limit)
    assert limits == [70, 100, 81, 100, 100]
    assert (state.finished, state.safe_step, state.best.forecast) == (True, 3, HOLDS)
    assert TypeAdapter(ControllerState).validate_json(json.dumps(asdict(state))) == state


def test_accuracy_ranks_before_length():
    order = [replace(FALLS, accuracy_change=-0.3), FALLS, HOLDS, replace(HOLDS, token_cut=0.5), MEETS]
    assert all(worse.rank < better.rank for worse, better in pairwise(order))


@pytest.mark.parametrize(
    ("right", "tokens", "test", "doubts"),
    [
        (50, 20, 6000, []),
        (50, 20, 200, ["The test is too small"]),
        (50, 100, 6000, ["The goal may be out of reach"]),
        (1, 20, 5000, ["The goal may be out of reach", "The original is right"]),
    ],
)
def test_doubts_before_training(tmp_path, right, tokens, test, doubts):
    original = store_evaluation(tmp_path / "e", [[n < right, 0] for n in range(100)], [[tokens, 200]] * 100)
    found = Forecaster(original, Goal(), test, 4).doubts()
    assert [doubt[: len(start)] for doubt, start in zip(found, doubts, strict=True)] == doubts


def test_one_lucky_short_response_does_not_make_a_goal_reachable(tmp_path):
    tokens = [[5 if n == 0 else 120, 120] for n in range(100)]
    original = store_evaluation(tmp_path / "e", [[n < 10, 0] for n in range(100)], tokens)
    assert "only 1 of the original's 10 correct" in Forecaster(original, Goal(), 5000, 4).doubts()[0]


@pytest.mark.parametrize(
    ("right", "fell", "sure"), [(80, False, True), (48, False, False), (35, True, False)]
)
def test_noise_is_no_fall(tmp_path, right, fell, sure):
    before = store_evaluation(tmp_path / "a", [[n < 50] for n in range(100)], [[100]] * 100)
    after = store_evaluation(tmp_path / "b", [[20 <= n < 20 + right] for n in range(100)], [[10]] * 100)
    forecast = Forecaster(before, Goal(), 1000, 4).forecast(StoredEvaluation(after))
    assert (forecast.fell, forecast.chance > 0.95) == (fell, sure)


@pytest.mark.parametrize("groups", [{"groups_all_correct": 8}, {"groups_all_wrong": 8, "truncated": 1.0}])
def test_advice_names_max_tokens_only_where_it_is_the_limit_in_force(groups):
    config = TrainConfig(model="m", data="d", profile="cpu", recipe="dler", max_tokens=256)
    row = defaultdict(int, groups=8, **groups)

    def advice(limit):
        return dict(diagnose([row | {"max_tokens": limit}], config))["unfilled"]

    assert "--max-tokens" in advice(256)
    assert "--max-tokens" not in advice(20)
