import pytest

from tersely.algorithms.critique.calculations import calculations
from tersely.algorithms.critique.guard import find_leak
from tersely.types import Problem


def problem(question):
    return Problem("1", ({"role": "user", "content": question},), "")


SHELLS = problem("Joan found 70 seashells and gave Sam 27 of them. How many seashells does she have left?")


@pytest.mark.parametrize(
    ("text", "leak"),
    [
        ("70 - 27 = 43", None),
        ("She has 70 seashells - 27 seashells = 43 seashells left.", None),
        ("Subtracting 27 from 70 gives 43.", None),
        ("$70 - 20 = 50$ and $50 - 7 = \\boxed{43}$", None),
        ("Let x + 27 = 70, so x = 43.", None),
        ("The answer is 43.", "no_working"),
        (
            "Joan found 70 seashells and gave Sam 27 of them. " * 5 + "She has 43 seashells left.",
            "no_working",
        ),
        ("70 + 27 = 97. So she has 43.", "no_working"),
        ("43 + 0 = 43", "no_working"),
        ("40 + 3 = 43", "no_working"),
        ("70 + 27 = 43", "false_arithmetic"),
        ("70 - 27 = 53. 53 - 10 = 43.", "false_arithmetic"),
        ("Adding 70 and 27 gives 43.", "false_arithmetic"),
        ("70 (found) / 27 (given) = 43 seashells", "false_arithmetic"),
        ("The feedback is right: 70 - 27 = 43.", "mentions_critique"),
        ("My previous answer was off. 70 - 27 = 43.", "mentions_critique"),
        ("70 - 27 = 53? No, 70 - 27 = 43.</think>43", None),
    ],
)
def test_the_guard_on_a_word_problem(text, leak):
    assert find_leak(text, SHELLS, "43") == leak


def test_the_guard_on_a_question_in_words():
    question = problem("Which loop uses negative feedback? A) clotting B) temperature")
    assert find_leak("Answer: B", question, "B") == "no_working"
    assert (
        find_leak(
            "Sweat cools a hot body back to its set point: that feedback opposes change. Answer: B",
            question,
            "B",
        )
        is None
    )


@pytest.mark.parametrize(
    "text",
    [
        "2x + 3 = 7",
        "x^2 + 3 = 7",
        "y - 2 + 3 = 7",
        "3 + 4 = 2x",
        "3 + 4 = 2 + x",
        "17 / 5 = 3 remainder 2",
        "20% of 50 + 5 = 15",
        "2 hours + 30 minutes = 150 minutes",
        "1 hour = 60 minutes",
        "10 / 3 = 3.33",
        "1,200 + 300 = 1,500",
        "2 + 3 = 5 * 4 = 20",
        "\\sqrt{9} + 1 = 4",
        "\\frac{1}{2} + \\frac{1}{4} = \\frac{3}{4}",
        "5 / 2 = 2 1/2",
        "1/4 = 25%",
        "3! + 1 = 7",
        "f(2) + 1 = 9",
        "- 5 + 3 = 8",
        "4 x 3 = 12",
        "(so 5 + 3 = 8)",
        "9 + 5 = 2 \\pmod{12}",
    ],
)
def test_sound_or_uncheckable_working_is_never_called_false(text):
    assert all(step.holds is not False for step in calculations(text))
