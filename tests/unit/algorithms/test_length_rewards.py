import json
import math
from dataclasses import replace
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import make_group, score_group

from tersely import InputError
from tersely.algorithms.advantages import DifficultyWeights
from tersely.algorithms.length_rewards import (
    AdaptiveLength,
    Cosine,
    L1Max,
    Laser,
    RelativeLength,
    RescaledByLength,
    repeats_itself,
)
from tersely.algorithms.limits import LimitBySolveRate
from tersely.config.resolve import resolve_train

LENGTHS = [5000, 6000, 7000, 8000]


def lead(correct, tokens=LENGTHS, **settings):
    config = resolve_train("lead", {"model": "", "data": "", **settings}, detect_profile=lambda _: "paper")
    group = score_group(make_group(correct, tokens), config.rewards)
    return group.rewards, config.advantage.compute([group])[0]


def near(values):
    return pytest.approx(values, abs=1e-4)


def test_the_difficulty_weights_are_the_papers():
    weights = [DifficultyWeights().weight(rate) for rate in (0, 0.25, 0.5, 0.75, 1)]
    assert weights == near([1.4994, 1.4926, 1.4166, 0.95, 0.4834])
    assert DifficultyWeights(easy=1, hard=3, midpoint=0.1, steepness=1e6).weight(0.9) == 1


@pytest.mark.parametrize(
    ("correct", "rewards", "advantages"),
    [
        ([1, 1, 1, 0], [1.0513, 1, 0.9512, -1], [0.5225, 0.4738, 0.4275, -2.2371]),
        ([1, 1, 1, 1], [1.0598, 1.0196, 0.9808, 0.9436], [0.5689, 0.1799, -0.6028, -1.7194]),
        ([1, 0, 0, 0], [1, -1, -1, -1], [2.2390, -0.475, -0.475, -0.475]),
    ],
)
def test_leads_worked_examples(correct, rewards, advantages):
    assert lead(correct) == (near(rewards), near(advantages))


def test_equal_lengths_carry_no_length_signal():
    assert lead([1, 1, 0], [7, 7, 7])[0] == [1, 1, -1]
    assert lead([1, 1, 1], [7, 7, 7]) == ([1, 1, 1], [0, 0, 0])


def test_a_group_with_no_success_gets_no_advantage_whatever_its_rewards():
    assert lead([0, "no_answer", "cut_off", 0], **{"rewards.lead.no_answer": 0}) == ([-1, 0, 0, -1], [0] * 4)


def test_each_part_of_lead_switches_off():
    assert lead([1, 1, 1, 0], **{"rewards.lead.alpha": 0})[0] == [1, 1, 1, -1]
    assert lead([1, 1, 1, 0], **{"rewards.lead.wrong": 0})[0] == near([1.0513, 1, 0.9512, 0])
    assert lead([1, 0, 0, 0], **{"advantage.difficulty": False})[1] == near([1.5, -0.5, -0.5, -0.5])


def test_length_is_free_while_the_three_shortest_are_short():
    assert lead([1, 1, 1, 1], **{"rewards.lead.free_tokens": 6000})[0] == [1] * 4
    assert lead([1, 1, 1, 1], **{"rewards.lead.free_tokens": 5999})[0][0] > 1


def test_only_a_loop_with_no_answer_gets_the_repetition_penalty():
    group = make_group(["cut_off", "no_answer", "wrong", "correct", "cut_off"])
    looping = [replace(rollout, text="so " + "let me see " * 10) for rollout in group.rollouts[:4]]
    group = replace(group, rollouts=(*looping, group.rollouts[4]))
    assert RelativeLength(repetition=-1.5).score(group) == [-1.5, -1.5, -1, 1, -1]
    assert RelativeLength().score(group) == [-1, -1, -1, 1, -1]


@pytest.mark.parametrize(
    ("run", "times", "loops"), [(1, 10, True), (1, 9, False), (30, 10, True), (30, 9, False), (31, 10, False)]
)
def test_a_loop_is_ten_runs_of_up_to_thirty_words(run, times, loops):
    padding = " ".join(f"p{i}" for i in range(50))
    assert repeats_itself(f"{padding} {''.join(f'w{i} ' for i in range(run)) * times}end") is loops
    assert not repeats_itself("")


def test_the_other_penalties_follow_their_formulas():
    group = make_group([1, 1, 1, 1, 0, 0], [2000, 4000, 5000, 8000, 2000, 8000], limit=8000)
    assert Cosine(target=4000).score(group) == near([0.75, 0.5, 0.5, 0.5, -0.75, -0.5])
    assert Cosine().score(group)[1] == near(0.75)
    assert L1Max().score(group) == near([1, 0.5, 0.2, 0, 0, 0])
    assert L1Max(target=40).score(make_group([1], [50])) == near([0.2])
    assert Laser().score(group) == [1.5, 1.5, 1, 1, -0.5, -0.5]


@pytest.mark.parametrize(
    "reward", [RelativeLength(), RelativeLength(no_answer=0, free_tokens=50), Cosine(), L1Max(), Laser()]
)
@given(st.lists(st.tuples(st.sampled_from([1, 0, "cut_off"]), st.integers(1, 200)), min_size=2, max_size=16))
def test_shorter_never_earns_less_and_wrong_never_more(reward, rows):
    group = make_group(*zip(*rows, strict=True), limit=200)
    scored = list(zip(group.rollouts, reward.score(group), strict=True))
    assert all(
        value >= other_value
        for rollout, value in scored
        for other, other_value in scored
        if rollout.correct and (not other.correct or rollout.tokens <= other.tokens)
    )
    right, wrong = reward.score(make_group([1, 0], [10, 10], limit=200))
    assert right > wrong


def test_a_rate_at_a_threshold_takes_the_tighter_limit():
    groups = [make_group([1] * right + [0] * (4 - right), limit=4000) for right in range(5)]
    assert [LimitBySolveRate().tokens(group) for group in groups] == [4000, 4000, 2000, 2000, 2000]
    tiers = LimitBySolveRate(thresholds=(0.25, 0.75, 1), shares=(1, 0.75, 0.5, 0.25))
    assert [tiers.tokens(group) for group in groups] == [4000, 3000, 3000, 2000, 1000]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"thresholds": [0.2, 0.5]}, "one share a tier"),
        ({"thresholds": [0.5, 0.2], "shares": [1] * 3}, "order"),
    ],
)
def test_faulty_tiers_are_refused(options, message):
    with pytest.raises(InputError, match=message):
        LimitBySolveRate.parse(options)


def test_gr3_divides_by_the_length_relative_to_the_whole_group():
    group = make_group([1, 1, 0, "cut_off"], [10, 30, 20, 20])
    assert RescaledByLength().score(group) == near([1 / 1.165, 1 / 1.495, 0, 0])


def test_acoer_starts_from_the_token_limit():
    group = make_group([1, 1, 1, 0], [20, 60, 100, 5], limit=100)
    assert AdaptiveLength().score(group) == near([1.017965, 1.012263, 1, 0])


def acoer_schedule(accuracies, **options):
    """The alpha that each batch was scored with, and the last batch's rewards."""
    reward, alphas = AdaptiveLength(**options), {}
    bench = SimpleNamespace(memory={}, note=lambda _, alpha: alphas.update({batch: alpha}))
    for batch, right in enumerate(accuracies):  # noqa: B007
        group = make_group([1] * right + [0] * (4 - right), [20, 60, 40, 40], limit=100)
        (rewards,) = reward.score_all([group], bench)
        bench.memory = json.loads(json.dumps(bench.memory))
    return list(alphas.values()), rewards


def test_acoer_waits_then_rises_to_its_cap_and_tightens_its_budget():
    alphas, rewards = acoer_schedule([4] * 400)
    assert alphas[198:202] == pytest.approx([0.02, 0.02, 0.0204, 0.020808])
    assert alphas[-1] == 0.5
    assert rewards == near([1 + 0.5 * math.log(1 + 5 * (1 - 20 / 34), 6), 1, 1, 1])


def test_acoer_backs_off_to_its_floor_while_accuracy_falls():
    alphas, _ = acoer_schedule([4] * 5 + [0] * 30, warmup=5, window=5)
    assert alphas[5:8] == pytest.approx([0.0204, 0.0204 * 0.95, 0.0204 * 0.95**2])
    assert alphas[-1] == 0.01
