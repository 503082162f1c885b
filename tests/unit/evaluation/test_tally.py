"""A vote counts answers as the same when the verifier does."""

import pytest

from tersely.core.values import Group, Problem, Rollout
from tersely.evaluation.votes import Tally, count_votes
from tersely.rollout.grader import Grader
from tersely.rollout.grading import grade_group, ungraded
from tersely.tasks.task import Task
from tersely.verifiers.catalogue import build_verifier

TABLE = "CREATE TABLE t (n INT); INSERT INTO t VALUES (1), (2);"


def same_first_word(reply, row):
    return reply.split()[0] == row["gold"].split()[0]


def tally(verifier, replies):
    task = Task(verifier=build_verifier({"kind": verifier, "isolation": "none"}))
    question = ({"role": "user", "content": "?"},)
    problem = Problem("1", question, "", spec={"db": TABLE}, self_gold=True, task=task)
    rollouts = tuple(Rollout((7, 7), reply or "\\boxed{9}", ungraded(reply is not None)) for reply in replies)
    return count_votes(grader := Grader(), grade_group(grader, Group(problem, (), rollouts, 8)))


def call(city):
    return f'<tool_call>{{"name": "weather", "arguments": {{"city": "{city}"}}}}</tool_call>'


@pytest.mark.parametrize(
    ("verifier", "replies", "gold", "votes", "runner_up"),
    [
        ("math", ["\\boxed{3}", "\\boxed{1/2}", "The answer is 0.5.", "#### 50%", "Hm."], "1/2", 3, 1),
        ("math", [None, None, "<think>\\boxed{9}", "\\boxed{4}"], "4", 1, 0),
        ("math", ["I cannot say.", None], "", 0, 0),
        ("math", ["B", "The answer is (B).", "C"], "B", 2, 1),
        ("exact", ["refund", "**Billing**", "billing", ""], "Billing", 2, 1),
        ("json", ['{"a": 1, "b": 2}', 'Here: {"b": 2.0, "a": 1}', '{"a": true, "b": 2}'], None, 2, 1),
        ("tool-call", [call("Rome"), call("Oslo"), call("Oslo"), "It rains."], None, 2, 1),
        (
            "sql",
            ["SELECT x FROM nowhere"] * 3 + ["SELECT max(n) FROM t", "SELECT count(*) FROM t", "SELECT 1"],
            "SELECT max(n) FROM t",
            2,
            1,
        ),
        (same_first_word, ["No way", "Yes sure", "Yes indeed"], "Yes sure", 2, 1),
    ],
)
def test_answers_that_the_verifier_finds_alike_vote_together(verifier, replies, gold, votes, runner_up):
    found, sound = tally(verifier, replies)
    assert found == Tally(
        found.gold if gold is None else gold, votes, runner_up, len(replies), 2 * len(replies)
    )
    assert sound


def test_a_verifier_that_fails_makes_a_tally_unsound():
    assert tally(lambda reply, row: row["missing"], ["a", "a"]) == (Tally("", 0, 0, 2, 4), False)


@pytest.mark.parametrize(
    ("votes", "runner_up", "majority", "clear"),
    [(5, 3, 0.5, True), (4, 1, 0.5, False), (3, 2, 0.25, True), (3, 3, 0.25, False), (0, 0, 0, False)],
)
def test_a_clear_majority_passes_its_share_and_has_no_equal(votes, runner_up, majority, clear):
    assert Tally("", votes, runner_up, 8, 0).is_clear(majority) == clear
