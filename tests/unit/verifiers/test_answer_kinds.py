"""Multiple-choice, true/false and list answers, in the shapes of the public sets."""

from collections import Counter

import pytest
from support import load_problems, write_jsonl

from tersely.data.columns import Columns
from tersely.verifiers.math.verifier import MathVerifier

GASES = ["neon", "argon", "carbon dioxide", "12"]


def load(folder, *rows):
    return load_problems(str(write_jsonl(folder / "d.jsonl", rows)), Columns(), purpose="eval")


def pays(problem, response):
    return MathVerifier().verify(response, problem).correct


@pytest.mark.parametrize(
    "row",
    [
        {"choices": GASES, "answer": 2},
        {"options": GASES, "answer": "C", "answer_index": 2, "cot_content": ""},
        {"choices": {"label": list("1234"), "text": GASES}, "answerKey": "3"},
        {
            "options": [f"({letter}) {text}" for letter, text in zip("ABCD", GASES, strict=True)],
            "answer": "c",
        },
        {**dict(zip("ABCD", GASES, strict=True)), "answer": "C"},
    ],
)
def test_choices_load_and_grade_by_letter_or_text(tmp_path, row):
    (problem,) = load(tmp_path, {"question": "Which?", **row})
    assert (problem.gold, problem.choices) == ("C", tuple(GASES))
    assert "C) carbon dioxide" in problem.question
    right = [
        "Answer: C",
        "The answer is (C).",
        "\\boxed{\\text{C}}",
        "The answer is Carbon dioxide.",
        "C",
        "C) carbon dioxide",
    ]
    assert all(pays(problem, response) for response in right)
    assert not any(
        pays(problem, r)
        for r in ("Answer: B", "Answer: C or D", "Answer: 12", "Answer: neon", "C) or D)", "C) no\nD) yes")
    )


def test_gpqas_choices_are_shuffled_the_same_way_every_time(tmp_path):
    wrong = {f"Incorrect Answer {n}": f"wrong {n}" for n in (1, 2, 3)}
    rows = [{"Question": f"q{n}", "Correct Answer": f"right {n}\n", **wrong} for n in range(200)]
    problems = load(tmp_path, *rows)
    assert all(p.choices["ABCD".index(p.gold)].startswith("right") for p in problems)
    assert min(Counter(problem.gold for problem in problems)[letter] for letter in "ABCD") > 30
    assert load(tmp_path, *rows[::-1])[0].question == problems[-1].question


@pytest.mark.parametrize(
    ("kind", "gold", "right", "wrong"),
    [
        ("bool", "True", "\\text{true}", "False"),
        ("bool", False, "No", "Yes"),
        ("option", "(b)", "B", "(a)"),
        ("integer", "100", "100", "101"),
        ("float", "0.333", "1/3", "0.35"),
        ("list of integer", "[1, 2, 3]", "(1,2,3)", "[3, 2, 1]"),
        ("list of integer", [1, 2, 3], "1, 2, 3", "1, 2 or 3"),
        ("list of float", "[0.5, 3.14]", "[1/2, 3.1416]", "[3.14, 0.5]"),
    ],
)
def test_theoremqas_types(tmp_path, kind, gold, right, wrong):
    row = {"Question": "?", "Answer": gold, "Answer_type": kind, "Picture": None}
    (problem,) = load(tmp_path, row, row | {"Picture": {"path": "figure.png"}})
    assert pays(problem, f"\\boxed{{{right}}}")
    assert not pays(problem, f"\\boxed{{{wrong}}}")
