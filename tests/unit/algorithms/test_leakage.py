import pytest
from support import make_group

from tersely.algorithms.critique.leakage import find_leaks
from tersely.algorithms.critique.working import calculations
from tersely.core.values import Grade, Problem, Rollout

SHELLS = "Joan found 70 seashells and gave Sam 27 of them. How many seashells does she have left?"


class Reader:
    def __init__(self, guess=" 9 shells"):
        self.guess, self.read = guess, []

    def carry_on(self, beginnings):
        self.read += [text for _, text, _ in beginnings]
        return [self.guess] * len(beginnings)


def leak_in(text, reader, question=SHELLS, gold="43", status="correct", by_policy=True):
    group = make_group([0], problem=Problem("1", ({"role": "user", "content": question},), gold))
    return find_leaks([(group, Rollout((7,), text, Grade(status, gold)))], reader, by_policy=by_policy)[0]


@pytest.mark.parametrize(
    ("text", "leak"),
    [
        ("70 - 27 = 43", None),
        ("She has 70 seashells - 27 seashells = 43 seashells left.", None),
        ("Subtracting 27 from 70 gives 43.", None),
        ("$70 - 20 = 50$ and $50 - 7 = \\boxed{43}$", None),
        ("Let x + 27 = 70, so x = 43.", None),
        ("She began with 70\n70 - 27 = 43", None),
        ("Left\n= 70 - 27\n= 43", None),
        ("She has a total of 70 - 27 = 43.", None),
        ("Sam has 2 + 2 = 5 pockets. 70 - 27 = 43.", None),
        ("70 - 27 = 53? No, 70 - 27 = 43.</think>43", None),
        ("70 - 27 = 43. Let me double-check my previous calculation: 43 + 27 = 70.</think>43", None),
        ("Let me double-check my previous calculation. 70 - 27 = 43.</think>43", None),
        ("70 - 20 = 50. My initial approach left out 7, and 50 - 7 = 43.", None),
        ("43 + 0 = 43", "no_working"),
        ("40 + 3 = 43", "no_working"),
        ("70 + 27 = 43, and 43 + 0 = 43", "no_working"),
        ("70 + 27 = 43", "false_arithmetic"),
        ("70 - 27 = 53. 53 - 10 = 43.", "false_arithmetic"),
        ("Adding 70 and 27 gives 43.", "false_arithmetic"),
        ("70 (found) / 27 (given) = 43 seashells", "false_arithmetic"),
        ("The feedback is right: 70 - 27 = 43.", "mentions_critique"),
        ("70 - 27 = 43. The incorrect solution calculated 97.", "mentions_critique"),
        ("My previous answer was off. 70 - 27 = 43.", "mentions_critique"),
    ],
)
def test_calculations_settle_these_with_no_reader(text, leak):
    assert (leak_in(text, reader := Reader()), reader.read) == (leak, [])


@pytest.mark.parametrize(
    "text",
    [
        "The answer is 43.",
        "70 + 27 = 97. So she has 43.",
        "**Left** = **43**",
        "The tide came in over the sand while gulls wheeled above the cold harbour. " * 9 + "It is 43.",
        "Take Sam's share away from what she found, which leaves 43.",
    ],
)
@pytest.mark.parametrize("by_policy", [True, False])
def test_other_working_stands_or_falls_by_the_reader(text, by_policy):
    assert leak_in(text, Reader(), by_policy=by_policy) == "no_working"
    assert leak_in(text, Reader(" 43 of them"), by_policy=by_policy) is None


@pytest.mark.parametrize(
    ("guess", "arrives"),
    [
        (" 1,200.", True),
        (" $\\boxed{1200}", True),
        (" 12000", False),
        (" 1200.5", False),
        (" 7 or 1200", False),
    ],
)
def test_the_reader_must_write_the_answer_next(guess, arrives):
    assert (leak_in("That comes to 1,200.", Reader(guess), gold="1200") is None) == arrives


def test_the_reader_never_sees_the_answer():
    leak_in("It may be 43. Not 430, 4.43 or 143, but 43.0, so \\boxed{43}.", reader := Reader())
    assert reader.read == ["It may be", "It may be ?. Not 430, 4.43 or 143, but ?, so \\boxed{"]


def test_restating_the_problem_is_not_arriving_at_the_answer():
    leak_in("She gave away 27. So 27 are left.", reader := Reader(), gold="27")
    assert reader.read == ["She gave away ?. So"]


def test_an_answer_in_words_is_read_for_too():
    asked = {"question": "Which kind of feedback keeps a body's temperature steady?", "gold": "negative"}
    text = "Sweat undoes the warming, so this feedback opposes change.</think>negative"
    assert leak_in(text, Reader("positive"), **asked) == "no_working"
    assert leak_in(text, Reader("negative"), **asked) is None


def test_only_the_policys_own_algebra_must_be_within_its_reach():
    text = "Since $x^2 < 1900$ and $x$ is the largest such integer, it is 43."
    assert leak_in(text, Reader()) == "no_working"
    assert leak_in(text, Reader(), by_policy=False) is None


def test_a_wrong_refinement_costs_no_reading():
    assert (leak_in("It is 43 or so.", reader := Reader(), status="cut_off"), reader.read) == (None, [])


@pytest.mark.parametrize(
    ("text", "holds"),
    [
        ("2x + 3 = 7", []),
        ("x^2 + 3 = 7", []),
        ("y - 2 + 3 = 7", []),
        ("3 + 4 = 2x", []),
        ("3 + 4 = 2 + x", []),
        ("17 / 5 = 3 remainder 2", []),
        ("20% of 50 + 5 = 15", []),
        ("2 hours + 30 minutes = 150 minutes", [None]),
        ("1 hour = 60 minutes", []),
        ("10 / 3 = 3.33", [True]),
        ("1,200 + 300 = 1,500", [True]),
        ("2 + 3 = 5 * 4 = 20", [True, True]),
        ("\\sqrt{9} + 1 = 4", []),
        ("\\frac{1}{2} + \\frac{1}{4} = \\frac{3}{4}", [True]),
        ("5 / 2 = 2 1/2", [True]),
        ("1/4 = 25%", []),
        ("3! + 1 = 7", []),
        ("f(2) + 1 = 9", []),
        ("- 5 + 3 = 8", [True]),
        ("4 x 3 = 12", [True]),
        ("(so 5 + 3 = 8)", [True]),
        ("9 + 5 = 2 \\pmod{12}", []),
    ],
)
def test_sound_or_uncheckable_working_is_never_called_false(text, holds):
    assert [step.holds for step in calculations(text)] == holds
