import random
from collections import defaultdict
from dataclasses import replace

import pytest
from support import make_group

from tersely.config.resolve import resolve_shorten, resolve_train
from tersely.trainer.diagnosis import diagnose, find_collapse
from tersely.trainer.metrics import _advantage_shares

FLAGS = {"model": "", "data": "", "prompts": 16}


def history(accuracies, groups=16, **fields):
    healthy = {
        "groups": groups,
        "groups_kept": groups,
        "informative": 1,
        "grad_norm": 1,
        "constant_rewards": [],
    }
    return [
        defaultdict(int, healthy | fields, step=step, accuracy=accuracy)
        for step, accuracy in enumerate(accuracies, 1)
    ]


def warnings(rows, recipe="lead", resolve=resolve_train):
    return dict(diagnose(rows, resolve(recipe, FLAGS, (), detect_profile=lambda _: "cpu")))


def test_a_crash_and_a_slide_are_collapses():
    assert (
        "from 80%, around step 4, to 10%" in warnings(history([0.3, 0.5] + [0.8] * 3 + [0.1] * 3))["collapse"]
    )
    slide = find_collapse(history([0.7] * 10 + [0.6] * 10 + [0.45] * 10))
    assert (slide.before, slide.now) == pytest.approx((0.7, 0.45))


def test_a_small_fall_is_none_however_large_the_batch():
    assert not find_collapse(history([0.7] * 10 + [0.6] * 10, groups=5000))


def test_a_fall_that_the_run_itself_causes_is_none():
    crash = [0.8] * 3 + [0.1] * 3
    assert not warnings(history(crash), resolve=resolve_shorten)
    assert not find_collapse(history(crash[:3]) + history(crash[3:], problems_resting=5))
    assert not find_collapse(history([None] * 8))


def test_a_steady_run_seldom_warns_even_if_each_group_is_all_right_or_all_wrong():
    draw = random.Random(0)

    def warns():
        rows = history([sum(draw.random() < 0.6 for _ in range(16)) / 16 for _ in range(40)])
        return any(find_collapse(rows[:step]) for step in range(1, 41))

    assert sum(warns() for _ in range(50)) <= 3


def test_each_reward_gets_its_share_of_the_squared_advantages():
    wrong = replace(make_group([0, 0]), terms={"correct": (0, 0), "conformance": (0.1, 0.9)})
    mixed = replace(make_group([1, 0]), terms={"correct": (1, 0), "conformance": (0.2, 0.4)})
    assert _advantage_shares([wrong, mixed], [[-0.4, 0.4], [0.4, -0.4]]) == pytest.approx(
        {"advantage_share_correct": (0 + 1.25) / 2, "advantage_share_conformance": (1 - 0.25) / 2}
    )
    assert _advantage_shares([wrong], [[0, 0]]) == _advantage_shares([make_group([1, 0])], [[1, -1]]) == {}


def test_conformance_that_decides_most_of_the_advantages_is_warned_of():
    assert not warnings(history([0.5] * 3, advantage_share_conformance=0.4), "pm4grpo")
    (warning,) = warnings(history([0.5] * 3, advantage_share_conformance=0.9), "pm4grpo").values()
    assert "'conformance' decided 90%" in warning
    assert "correct_only" in warning
