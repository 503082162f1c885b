import hashlib
import json
import re

import pytest
from support import load_problems

from tersely import grade
from tersely.data.columns import Columns
from tersely.data.sources.demo import EDITIONS, SIZES, generate


def load(source):
    return load_problems(source, Columns(), purpose="train")


@pytest.mark.parametrize(("name", "digest"), [("demo", "b99b0def3e3d68f7"), ("demo2", "a6c4df5239b4e2a6")])
def test_the_rows_behind_a_name_never_change_so_that_its_runs_resume(name, digest):
    rows = json.dumps([generate(name, split) for split in SIZES])
    assert hashlib.sha256(rows.encode()).hexdigest().startswith(digest)


@pytest.mark.parametrize("name", EDITIONS)
def test_the_solutions_are_right(name):
    for problem in load(f"{name}:train")[:200] + load(f"{name}:test"):
        working = problem.solution.splitlines()[-2]
        assert grade(f"\\boxed{{{working.partition('=')[0]}}}", problem.gold).correct
        assert grade(problem.solution, problem.gold).correct
        assert sorted(re.findall(r"\d+", problem.question)) == sorted(re.findall(r"\d+", working)[:2])
        assert not re.search(r"[][{}|]", problem.question)


def shapes(name, split):
    """A question's shape is its numbers, its punctuation and its short words."""
    return {
        re.sub(r"\b(?:[A-Z]\w+|[a-z]{4,})\b", "_", re.sub(r"\d+", "0", row["question"]))
        for row in generate(name, split)
    }


def test_the_second_edition_seldom_repeats_a_shape_or_an_order():
    assert len(shapes("demo", "train")) < 100
    assert len(shapes("demo2", "train")) > 1200
    subtractions = [row for row in generate("demo2", "train") if row["operation"] == "subtract"]
    pairs = [list(map(int, re.findall(r"\d+", row["question"]))) for row in subtractions]
    assert sum(first < second for first, second in pairs) / len(pairs) == pytest.approx(0.5, abs=0.1)


@pytest.mark.parametrize("name", EDITIONS)
def test_no_test_problem_has_the_shape_of_a_training_problem(name):
    assert not shapes(name, "train") & shapes(name, "test")
