"""Ways to fool a verdict, and what stands beside it then."""

import json
import re
from dataclasses import replace

import pytest
from support import make_group, read_jsonl, write_jsonl, write_stored

import tersely
from tersely import InputError
from tersely.core.values import Problem
from tersely.storage.run_folder import RunFolder

GOAL = {"cut": 50, "max_loss": 3}


def question(number):
    return f"Ann has {number} pens and buys {number + 7} more. How many pens has she got?"


@pytest.fixture
def stored(tmp_path):
    """An evaluation of 400 problems. `outcome` gives each one's status or truth, and `columns` its row."""

    def make(name, outcome=lambda n: n % 5 > 0, asked=question, columns=lambda _: {}, model="m", **settings):
        groups = []
        for n in range(400):
            problem = Problem(str(n + 1), ({"role": "user", "content": asked(n)},), "2", columns=columns(n))
            group = make_group([outcome(n)], [(100 if name == "before" else 10) + n % 7], problem=problem)
            groups.append(replace(group, limit=1000))
        return write_stored(
            tmp_path / name, groups, model=model, eval={"difficulty_columns": ["level"], **settings}
        )

    return make


def test_a_sound_test_passes_with_no_doubt(stored):
    result = tersely.compare(stored("before"), stored("after"), **GOAL)
    assert (result.verdict, result.doubts, result.problems) == ("pass", [], 400)


@pytest.mark.parametrize(
    ("before", "after", "words"),
    [
        ({"outcome": lambda _: "no_answer"}, {"outcome": lambda _: "no_answer"}, "right only 0.0%"),
        ({"outcome": lambda n: n < 6}, {"outcome": lambda n: n < 6}, "right only 1.5%"),
        ({"control": "brief"}, {}, "baseline is a control"),
    ],
)
def test_a_void_comparison_cannot_pass_and_says_why_everywhere(stored, cli, tmp_path, before, after, words):
    folders, goal = (stored("before", **before), stored("after", **after)), ("--cut", 50, "--max-loss", 3)
    status, out, _ = cli("compare", *folders, *goal)
    result = tersely.compare(*folders, **GOAL)
    assert (status, result.verdict, result.problems_needed) == (3, "inconclusive", None)
    assert "holds" not in result.reason
    assert all(words in text for text in (" ".join(out.split()), result.reason, " ".join(result.doubts)))


@pytest.mark.parametrize("status", ["cut_off", "error", "timeout"])
@pytest.mark.parametrize("every", [2, 5, 20])
def test_unknown_responses_prevent_a_pass_at_any_share(stored, status, every):
    before = stored("before", lambda n: n % every > 0 or status)
    result = tersely.compare(before, stored("after", lambda n: n % every > 0), **GOAL)
    assert (result.verdict, f"{400 // every} of the original's" in result.doubts[0]) == ("inconclusive", True)


def test_a_doubt_that_cannot_overturn_a_pass_stands_beside_it(stored, cli, tmp_path):
    def before(n):
        return "cut_off" if n % 8 == 0 else "error" if n == 1 else n % 2 > 0

    folders = stored("before", before), stored("after", lambda n: n % 10 > 0)
    status, out, _ = cli("compare", *folders)
    page = tersely.report(*folders, out=tmp_path / "report.html").read_text()
    assert status == 0
    assert len(re.findall("^Doubt: ", out, re.MULTILINE)) == page.count('<p class="doubt">') == 2


@pytest.mark.parametrize(
    "asked",
    [
        lambda n: question(3).replace(" ", " " * (1 + n)),
        lambda n: f"{'xyz'[n % 3] * (1 + n // 3)}: {question(3)}",
    ],
)
def test_copies_of_one_problem_count_as_one(stored, asked):
    result = tersely.compare(*(stored(name, lambda _: True, asked) for name in ("before", "after")), **GOAL)
    assert (result.verdict, result.problems) == ("inconclusive", 1)
    assert "400 rows are copies" in result.doubts[-1]


def test_one_last_question_after_other_turns_is_no_copy(stored):
    folders = [stored(name, asked=lambda _: "And in all?") for name in ("before", "after")]
    for folder in folders:
        rows = read_jsonl(folder / "samples.jsonl")
        write_jsonl(folder / "samples.jsonl", [row | {"context": row["id"]} for row in rows])
    assert tersely.compare(*folders).problems == 400


def test_rewordings_count_in_the_mean_and_as_one_in_its_interval(stored):
    def reworded(n):
        return (
            question(n // 2).replace("Ann", "Bea")
            if n % 2 and n < 300
            else question(n // 2 if n < 300 else n)
        )

    outcomes = (lambda n: n // 2 % 4 > 0), (lambda n: n // 2 % 3 > 0 or n >= 300)
    copied = tersely.compare(stored("before", outcomes[0], reworded), stored("after", outcomes[1], reworded))
    plain = tersely.compare(stored("before", outcomes[0]), stored("after", outcomes[1]))
    assert (copied.problems, copied.accuracy_change) == (250, pytest.approx(plain.accuracy_change))
    widths = [high - low for low, high in (copied.accuracy_change_ci, plain.accuracy_change_ci)]
    assert widths[0] > 1.25 * widths[1]


@pytest.mark.parametrize(("seen", "verdict"), [(400, "inconclusive"), (60, "inconclusive"), (3, "pass")])
@pytest.mark.parametrize(
    "log", ["trained_on.jsonl", "rollouts.jsonl"]
)  # an earlier release kept only the second
def test_a_test_that_the_model_was_trained_on_is_named(stored, tmp_path, log, seen, verdict):
    (tmp_path / "run").mkdir()
    RunFolder(tmp_path / "run").write_record({"config": {}})
    rows = [{"problem": question(n).replace("Ann", "Eve"), "gold": "2"} for n in range(seen)]
    write_jsonl(tmp_path / "run" / log, rows)
    # It gains on the problems that it has seen, and at 60 of them that hides its losses.
    after = stored(
        "after",
        lambda n: n < seen or (n % 5 > 0 and (seen != 60 or n % 50 != 1)),
        model=f"{tmp_path}/run/model",
    )
    result = tersely.compare(stored("before"), after, **GOAL)
    assert (result.verdict, f"trained on {seen} of the test's 400" in result.doubts[0]) == (verdict, True)


def test_a_level_that_falls_fails_the_verdict_though_the_others_make_up_for_it(stored, cli):
    def columns(n):
        return {
            "id": f"q{n}",
            "level": 5 if n < 30 else 1,
            "meta": {"topic": "ab"[n % 2]},
            "size": n,
            "long": "x" * 999,
        }

    before = stored("before", lambda n: n < 250, columns=columns)
    after = stored("after", lambda n: 30 <= n < 330, columns=columns)
    status, out, _ = cli(
        "compare", before, after, "--slice", "meta.topic", "--slice", "size", "--worst", 2, "--json"
    )
    result = json.loads(out)
    assert (status, result["verdict"], result["accuracy_change_ci"][0] > 0) == (3, "fail", True)
    assert "level = 5 (30 problems) falls beyond the goal, from 100.0% to 0.0%" in result["reason"]
    named = [(one["column"], one["value"], one["problems"], one["regressed"]) for one in result["slices"]]
    assert named[:3] == [
        ("meta.topic", "a", 200, False),
        ("meta.topic", "b", 200, False),
        ("size", "0 to 79", 80, True),
    ]
    assert named[-2:] == [("level", 1, 370, False), ("level", 5, 30, True)]
    assert [(one["id"], one["solve_rate_after"]) for one in result["worst"]] == [("q0", 0), ("q1", 0)]
    alone = tersely.compare(before, after).slices[0].accuracy_change_ci
    assert result["slices"][-2]["accuracy_change_ci"][0] < alone[0]
    assert read_jsonl(before / "samples.jsonl")[1]["columns"] == {
        "id": "q1",
        "level": 5,
        "meta.topic": "b",
        "size": 1,
    }
    with pytest.raises(InputError, match=r"no short column 'levle'.*level"):
        tersely.compare(before, after, slices=["levle"])


def test_a_steep_fall_on_a_few_problems_is_unproven(stored):
    def columns(n):
        return {"level": "rare" if n < 4 else "usual"}

    result = tersely.compare(
        stored("before", lambda n: n < 200, columns=columns),
        stored("after", lambda n: n >= 4, columns=columns),
    )
    assert (result.verdict, [one.status for one in result.slices]) == ("pass", ["unproven", "held"])
