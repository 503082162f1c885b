"""Answers as models write them: among words, in plain text and in other languages."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import ROOT, read_jsonl, write_jsonl

from tersely import grade
from tersely.api.grade import grade_file
from tersely.core.rows import UnusableRowError
from tersely.data.cells import read_gold

CASES = read_jsonl(ROOT / "tests/cases/grading_more.jsonl")


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["kind"])
def test_labelled_cases(case):
    found = grade(case["response"], case["gold"], extract=case.get("extract", "committed"))
    assert found.correct == case["correct"]


@pytest.mark.parametrize("extract", ["committed", "last-number"])
@pytest.mark.parametrize(
    ("response", "right", "wrong"),
    [
        ("The answer is 2pi/3.", r"\frac{2\pi}{3}", "3"),
        ("The answer is sqrt(7).", r"\sqrt7", "7"),
        ("The answer is log 100.", None, "100"),
        ("The answer is H2O.", "H2O", "2"),
        ("The answer is x + 4.", "4+x", "4"),
        ("The answer is the square root of 9.", None, "9"),
        ("The answer is minus 12.", "-12", "12"),
        ("The answer is negative $5$.", "-5", "5"),
        ("The answer is at least 7.", None, "7"),
        ("The answer is less than $9$.", None, "9"),
        ("The answer is about 2 billion.", "2000000000", "2"),
        ("The answer is **3**2**.", "9", "32"),
        ("The answer is x**2.", "x^2", "2"),
        ("The answer is 3/4/2025.", "3/4/2025", "6/8/2025"),
        ("The answer is 3-1.", "3-1", "4-2"),
        ("The answer is tea.", "Tea", "eat"),
        (r"\boxed{B2A1}", "B2A1", "A1B2"),
        (r"\boxed{3 2 1}", "3 2 1", "1 2 3"),
        (r"\boxed{f'(x)}", "f'(x)", "f(x)"),
        (r"\boxed{\bar{z}}", r"\overline{z}", "z"),
        ("The answer is x = 3 and y = 4.", "x=3, y=4", "4"),
        ("The answer is 5 for Tom and 6 for Ann.", None, "5"),
        ("The answer is 20 (that is, 4 rows of 5).", "20", "5"),
        ("The answer is 17, not 16.", "17", "16"),
        ("The answer is 17, but maybe 16.", None, "17"),
        ("The answer is that the sum of the first 5 terms is 31.", "31", "5"),
        ("The answer is Apollo 11.", "Apollo 11", "Apollo 13"),
        ("The answer is St. Louis.", "St. Louis", "St. Paul"),
        ("The answer is one fourth of 4.", None, "4"),
        ("The answer is 10 at most.", None, "10"),
        ("The answer is no; 9 is odd.", "No", "9"),
        (r"\boxed{1:3}", "1:3", "10:30"),
        ("Answer: No, since 9 is odd.", "No", "Yes"),
        ("Answer: False, the angle is 80 degrees.", "False", "80"),
        ("The answer is (B). Option A is close, but it is wrong.", "B", "A"),
        ("The answer is B. Option B fits at first, but it is wrong.", None, "B"),
        ("Answer: choice D - the liver", "D", "C"),
        ("Answer: B and D", "BD", "B"),
        (r"\boxed{a+2b=7}", "7", "2"),
        (r"\boxed{2x=10}", None, "10"),
        (r"\boxed{10⁻³}", "0.001", "1000"),
        ("La respuesta es 42.", "42", "24"),
        ("Ответ: 15 яблок", "15", "51"),
        ("所以答案是3万。", None, "3"),
        ("答えは12です。", "12", "21"),
        ("<thought>It is \\boxed{3}.</thought>It is \\boxed{4}.", "4", "3"),
        ("Answer: 8\n\nFour boxes hold 6 each. Therefore there are 24.", None, "8"),
    ],
)
def test_an_answer_is_paid_for_what_it_says(response, right, wrong, extract):
    assert right is None or grade(response, right, extract=extract).correct
    assert not grade(response, wrong, extract=extract).correct


@pytest.mark.parametrize(
    ("response", "answer"),
    [
        (r"It costs $12\,500$.", r"12\,500"),
        (r"It is $1.5 \times 10^{6}$ km away.", r"1.5 \times 10^{6}"),
        ("She needs 2 1/2 cups.", "2 1/2"),
        ("The tank holds 9 cm^3.", "9"),
        ("It emits 5 tons of CO2.", "5"),
        ("They meet at 3:45.", "3:45"),
        ("She earns **$15/hour**.", "15"),
        ("Steps:\n- 4 pens\n- 7 pens", "7"),
        ("She has 12 + 5 = 17 pens.", "17"),
        ("She has 12 + 5 pens.", None),
        ("The angle is pi/6.", None),
        ("That gives 4x.", None),
        ("There are more than 10.", None),
    ],
)
def test_the_last_number_is_whole_and_stands_alone(response, answer):
    assert grade(response, "0", extract="last-number").answer == answer


PIECES = [
    *"019+-^!.,=<>(){}[]$%'\"\\ axB\n",
    "\\frac",
    " or ",
    "Answer: ",
    "that is wrong",
    "<think>",
    "####",
    "²",
]


@settings(max_examples=500)
@given(st.lists(st.sampled_from(PIECES) | st.text(max_size=2), max_size=8).map("".join))
def test_any_gold_that_is_read_equals_itself_when_boxed(written):
    try:
        gold, _ = read_gold(written)
    except UnusableRowError:
        return
    assert grade(f"So it is \\boxed{{{gold}}}.", written).correct


def test_the_function_and_the_command_read_a_gold_alike(tmp_path):
    golds = ["2 + 5 = 7\n#### 7", "7-", '["7", "14/2"]', "(7)", "n/a", "", "{'a': 7}"]
    file = write_jsonl(tmp_path / "a.jsonl", [{"gold": gold, "response": r"\boxed{7}"} for gold in golds])
    statuses = [found.status for found in grade_file(file)]
    assert statuses == [grade(r"\boxed{7}", gold).status for gold in golds]
    assert statuses[:6] == ["correct", "wrong", "correct", "error", "error", "error"]
