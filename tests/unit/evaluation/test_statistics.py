from dataclasses import replace
from itertools import combinations
from statistics import fmean

import pytest
from support import make_group

from tersely.core.values import Grade
from tersely.evaluation.statistics import majority_at_k, majority_credit, pass_at_k, summarise
from tersely.verifiers.math.verifier import MathVerifier

MATH = MathVerifier()


@pytest.mark.parametrize("correct", range(7))
@pytest.mark.parametrize("k", [1, 2, 6])
def test_pass_at_k_is_the_mean_over_all_subsets(correct, k):
    outcomes = [index < correct for index in range(6)]
    assert pass_at_k(6, correct, k) == pytest.approx(fmean(map(any, combinations(outcomes, k))))


@pytest.mark.parametrize(
    ("answers", "credit"),
    [
        (["2", "2", "3"], 1),
        (["2", "3"], 0.5),
        (["2", "2", "0.5", "1/2", "\\frac12"], 0),
        (["2", None, None], 1),
        ([None, None], 0),
    ],
)
def test_the_majority_votes_by_meaning(answers, credit):
    rollout = make_group([1]).rollouts[0]
    grades = [Grade({"2": "correct", None: "cut_off"}.get(answer, "wrong"), answer) for answer in answers]
    assert majority_credit([replace(rollout, grade=grade) for grade in grades], MATH) == credit


def test_cut_off_responses_are_wrong_and_their_tokens_count():
    result = summarise([make_group([1, "cut_off"], [10, 90]), make_group([0, "timeout"], [10, 10])])
    assert (result.pass_at_1, result.mean_tokens, result.truncated) == (0.25, 30, 0.25)
    assert (result.pass_at_k, result.grader_failures) == ({1: 0.25, 2: 0.5}, 1)


def test_votes_among_fewer_samples_are_disjoint():
    assert majority_at_k([make_group([1, 1, 0, 0, 1])], 2) == 0.5


@pytest.mark.parametrize(
    ("levels", "expected"),
    [
        (["Level 10", "Level 2", "Level 2"], [("2", 2, 0.25), ("10", 1, 1)]),
        (["hard", None, 1], [("1", 1, 0), ("hard", 1, 1), ("unrated", 1, 0.5)]),
        ([None] * 3, [("always solved", 1, 1), ("sometimes solved", 1, 0.5), ("never solved", 1, 0)]),
    ],
)
def test_results_by_difficulty(levels, expected):
    groups = [make_group(correct) for correct in ([1, 1], [1, 0], [0, 0])]
    rated = [
        replace(g, problem=replace(g.problem, columns={"Level": v}))
        for g, v in zip(groups, levels, strict=True)
    ]
    table = summarise(rated, ["difficulty", "level"]).by_difficulty
    assert [(row["difficulty"], row["problems"], row["accuracy"]) for row in table] == expected


def test_many_ratings_are_put_into_fifths():
    group = make_group([1])
    rated = [replace(group, problem=replace(group.problem, columns={"level": n / 7})) for n in range(50)]
    assert [row["problems"] for row in summarise(rated, ["level"]).by_difficulty] == [10] * 5


def test_traces_count_steps_and_whole_words_of_doubt():
    group = make_group([1, 0], [4, 12])
    texts = ["Butter it.\nDone.\n\n", "Wait, hmm.\n\n \nI am not sure.\n\nBut yes."]
    group = replace(
        group, rollouts=tuple(replace(r, text=t) for r, t in zip(group.rollouts, texts, strict=True))
    )
    figures = [
        (row["steps"], row["tokens_per_step"], row["doubt_words"]) for row in summarise([group]).traces
    ]
    assert figures == [(2, 4, 2), (1, 4, 0), (3, 4, 4)]
