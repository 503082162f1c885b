import pytest

from tersely.data.sources.demo import generate
from tersely.tasks.duplicates import cluster, shared_with
from tersely.tasks.keys import ProblemKey

APPLES = "Tom has 3 apples and buys 14 more. How many apples does he have?"
INSTRUCTION = (
    "You are a support agent. Read the ticket below, and reply with one of 3 labels, in 2 words at most: "
)


def count(*problems):
    return len({*cluster([ProblemKey(question, gold, "") for question, gold in problems])})


@pytest.mark.parametrize("gold", ["17", ""])
@pytest.mark.parametrize(
    "copy",
    [
        APPLES.replace(" ", "  "),
        APPLES.upper().replace(". ", " .\n"),
        APPLES.replace("3", "３").replace("Tom", "T\u200bom"),
        APPLES.replace("Tom", "Ben"),
        f"Please solve: {APPLES}",
        f"17. {APPLES}",
        f"Problem 212: {APPLES}",
        APPLES.replace("14", "14.00"),
    ],
)
def test_light_changes_make_a_copy_with_or_without_a_gold(copy, gold):
    others = [
        (f"Is {word} a fruit, or does he have none?", gold and word) for word in ("kale", "fig", "oak", "rye")
    ]
    assert count((APPLES, gold), (copy, gold), *others) == 5


@pytest.mark.parametrize(
    ("other", "gold", "problems"),
    [
        ("Tom owns 3 apples and purchases 14 more. How many apples does he have now?", "17", 1),
        ("How many apples does Tom have, if he buys 14 more and has 3?", "17", 1),
        (APPLES.replace("14", "15"), "18", 2),
        (APPLES.replace("buys", "eats"), "-11", 2),
        ("A train goes 14 km north, then 3 km east. What distance was covered?", "17", 2),
    ],
)
def test_a_rewording_keeps_the_numbers_the_gold_and_most_words(other, gold, problems):
    assert count((APPLES, "17"), (other, gold)) == problems


def test_an_amount_is_the_same_in_any_style():
    assert count(("A pen is $2.00. Two?", "4"), ("A pen is 2 dollars. Two?", "4.00")) == 1
    assert count(("Add 1,200 to 5.", ""), ("Add 1200 to 5.", ""), ("Add 1.2 to 5.", "")) == 2


def test_hundreds_of_rewordings_of_one_problem_are_one():
    names = [first + last for first in "BCDFGHJKLMNPRSTVWXYZ" for last in ("en", "ob", "al", "im", "ud") * 4]
    assert count(*((APPLES.replace("Tom", name + "e" * (n % 4)), "17") for n, name in enumerate(names))) == 1


@pytest.mark.parametrize("golds", [("billing", "refund"), ("", "")])
def test_a_shared_instruction_makes_no_copies(golds):
    tickets = [
        "card declined",
        "send it back",
        "charged twice",
        "arrived broken",
        "wrong invoice",
        "money please",
    ]
    assert count(*((INSTRUCTION + ticket, golds[n % 2]) for n, ticket in enumerate(tickets))) == len(tickets)


def test_without_golds_the_operators_tell_sums_apart():
    assert (
        count(("What is 3 + 4 here?", ""), ("What is 3 * 4 here?", ""), ("Hi", ""), ("Ho", ""), ("Hu", ""))
        == 5
    )


@pytest.mark.parametrize("name", ["demo", "demo2"])
def test_the_demos_test_shares_no_problem_with_its_training(name):
    test, train = (
        [ProblemKey(r["question"], str(r["answer"]), "") for r in generate(name, s)]
        for s in ("test", "train")
    )
    assert not any(shared_with(test, train))
    assert all(shared_with(train[:50], train))
