"""Grading runs beside sampling, behind one interface."""

import threading
from dataclasses import replace

import pytest
from support import CPU, load_sampler, make_group

from tersely.core.errors import ServiceError
from tersely.core.values import Group, Rollout
from tersely.inference.settings import SamplerSettings, Sampling
from tersely.models.chat_format import ChatFormat
from tersely.rollout.chat_models import ChatModels
from tersely.rollout.grader import Grader
from tersely.rollout.grading import grade_as_ready, grade_groups, ungraded
from tersely.rollout.policy import TokenPolicy
from tersely.rollout.requests import SampleRequest
from tersely.rollout.workbench import StepWorkbench
from tersely.tasks.task import Task, Variant
from tersely.verifiers.catalogue import build_verifier

PROBLEM = make_group([1]).problem


def calls(function):
    return Task(
        verifier=build_verifier({"kind": lambda reply, row: bool(function(reply)), "isolation": "none"})
    )


def sampled(task, text, finished=True, problem=0):
    return Group(
        replace(PROBLEM, id=str(problem), task=task), (), (Rollout((7,), text, ungraded(finished)),), 8
    )


def test_a_slow_verifier_does_not_stall_the_sampler(tiny, monkeypatch):
    sampler, all_sampled = load_sampler(tiny(), rows=2), threading.Event()
    generate = sampler.generate
    monkeypatch.setattr(sampler, "generate", lambda *arguments: (generate(*arguments), all_sampled.set()))
    problem = replace(PROBLEM, task=calls(lambda _: all_sampled.wait(20)))
    requests = [SampleRequest(problem, seed, 2, Variant(Sampling(), 64)) for seed in range(12)]
    groups = TokenPolicy(ChatFormat.load(tiny()), sampler, Grader()).sample(requests)
    assert [group.seed for group in groups] == list(range(12))
    assert {r.grade.status for group in groups for r in group.rollouts} - {"cut_off", "no_answer"} == {
        "correct"
    }


def test_groups_are_graded_at_once_and_come_back_in_order():
    last_is_done = threading.Event()
    task = calls(lambda text: last_is_done.wait(20) if text == "first" else last_is_done.set())
    groups = grade_groups(Grader(), [sampled(task, "first"), sampled(task, "last")])
    assert [(group.rollouts[0].text, group.solve_rate) for group in groups] == [("first", 1), ("last", 0)]


def test_a_cut_off_response_never_reaches_the_verifier():
    (group,) = grade_groups(Grader(), [sampled(calls(pytest.fail), "2", finished=False)])
    assert group.rollouts[0].cut_off


def test_a_verifier_that_keeps_raising_ends_the_sampling():
    task = calls(lambda _: 1 / 0)

    def sample_for_long(hand_over):
        for index in range(2000):
            hand_over(index, sampled(task, "2", problem=index))
            threading.Event().wait(0.01)
        pytest.fail("the whole batch was sampled")

    with pytest.raises(ServiceError, match=r"20 replies in a row.*ZeroDivisionError"):
        grade_as_ready(Grader(), sample_for_long, 2)


def test_failures_stop_nothing_if_they_are_apart_or_on_one_problem():
    grader, task = Grader(), calls(lambda text: 1 / int(text))
    apart = [sampled(task, "0" if index % 15 else "1", problem=index) for index in range(90)]
    assert sum(group.rollouts[0].grade.failed for group in grade_groups(grader, apart)) == 84
    assert len(grade_groups(grader, [sampled(task, "1"), *[sampled(task, "0")] * 90])) == 91


def test_groups_that_were_sampled_before_a_failure_are_still_handed_on():
    def fail_after_one(hand_over):
        hand_over(0, sampled(calls(bool), "2"))
        raise KeyboardInterrupt

    saved = []
    with pytest.raises(KeyboardInterrupt):
        grade_as_ready(Grader(), fail_after_one, 2, lambda _, group: saved.append(group))
    assert [group.successes for group in saved] == [1]


def test_a_note_stays_with_its_own_response_and_survives_a_copy():
    shared = {"source": "given"}
    first, second = (replace(rollout, notes=shared) for rollout in make_group([1, 1]).rollouts)
    StepWorkbench(None, ChatModels(CPU, SamplerSettings()), Sampling()).note(first, seen=True)
    assert replace(first, origin="refined").notes == {"source": "given", "seen": True}
    assert second.notes == shared == {"source": "given"}
