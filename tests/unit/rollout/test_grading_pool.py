"""Grading runs beside sampling, behind one interface."""

import threading
from dataclasses import replace

import pytest
from support import CPU, load_sampler, make_group

from tersely.core.errors import ServiceError
from tersely.inference.settings import SamplerSettings, Sampling
from tersely.models.chat_format import ChatFormat
from tersely.rollout.chat_models import ChatModels
from tersely.rollout.grader import Grader
from tersely.rollout.grading import Response, UngradedGroup, grade_as_ready, grade_groups
from tersely.rollout.policy import Task, TokenPolicy
from tersely.rollout.workbench import StepWorkbench
from tersely.verifiers.catalogue import build_verifier

PROBLEM = make_group([1]).problem


def calls(function):
    return Grader(build_verifier({"kind": lambda reply, row: bool(function(reply)), "isolation": "none"}))


def ungraded(text, finished=True, problem=0):
    return UngradedGroup(replace(PROBLEM, id=str(problem)), [Response((7,), text, finished)], token_limit=8)


def test_a_slow_verifier_does_not_stall_the_sampler(tiny, monkeypatch):
    sampler, all_sampled = load_sampler(tiny(), rows=2), threading.Event()
    generate = sampler.generate
    monkeypatch.setattr(sampler, "generate", lambda *arguments: (generate(*arguments), all_sampled.set()))
    policy = TokenPolicy(ChatFormat.load(tiny()), sampler, calls(lambda _: all_sampled.wait(20)))
    groups = policy.sample([Task(PROBLEM, seed, 2, 64) for seed in range(12)], Sampling())
    assert [group.seed for group in groups] == list(range(12))
    assert {r.grade.status for group in groups for r in group.rollouts} - {"cut_off", "no_answer"} == {
        "correct"
    }


def test_groups_are_graded_at_once_and_come_back_in_order():
    last_is_done = threading.Event()
    verifier = calls(lambda text: last_is_done.wait(20) if text == "first" else last_is_done.set())
    groups = grade_groups(verifier, [ungraded("first"), ungraded("last")])
    assert [(group.rollouts[0].text, group.solve_rate) for group in groups] == [("first", 1), ("last", 0)]


def test_a_cut_off_response_never_reaches_the_verifier():
    (group,) = grade_groups(calls(pytest.fail), [ungraded("2", finished=False)])
    assert group.rollouts[0].cut_off


def test_a_verifier_that_keeps_raising_ends_the_sampling():
    def sample_for_long(hand_over):
        for index in range(2000):
            hand_over(index, ungraded("2", problem=index))
            threading.Event().wait(0.01)
        pytest.fail("the whole batch was sampled")

    with pytest.raises(ServiceError, match=r"20 replies in a row.*ZeroDivisionError"):
        grade_as_ready(calls(lambda _: 1 / 0), sample_for_long)


def test_failures_stop_nothing_if_they_are_apart_or_on_one_problem():
    grader = calls(lambda text: 1 / int(text))
    apart = [ungraded("0" if index % 15 else "1", problem=index) for index in range(90)]
    assert sum(group.rollouts[0].grade.failed for group in grade_groups(grader, apart)) == 84
    assert len(grade_groups(grader, [ungraded("1"), *[ungraded("0")] * 90])) == 91


def test_groups_that_were_sampled_before_a_failure_are_still_handed_on():
    def fail_after_one(hand_over):
        hand_over(0, ungraded("2"))
        raise KeyboardInterrupt

    saved = []
    with pytest.raises(KeyboardInterrupt):
        grade_as_ready(calls(bool), fail_after_one, saved.append)
    assert [group.successes for group in saved] == [1]


def test_a_note_stays_with_its_own_response_and_survives_a_copy():
    shared = {"source": "given"}
    first, second = (replace(rollout, notes=shared) for rollout in make_group([1, 1]).rollouts)
    StepWorkbench(None, ChatModels(CPU, SamplerSettings()), Sampling()).note(first, seen=True)
    assert replace(first, origin="refined").notes == {"source": "given", "seen": True}
    assert second.notes == shared == {"source": "given"}
