from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction
from functools import partial

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import ROOT, read_jsonl

from tersely import grade
from tersely.verifiers.math import verifier
from tersely.verifiers.math.arithmetic import exact_value
from tersely.verifiers.math.equivalence import equivalent
from tersely.verifiers.math.extraction import extract_answer
from tersely.verifiers.workers import WorkerPool

CASES = read_jsonl(ROOT / "tests/cases" / "grading.jsonl")


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["kind"])
def test_labelled_cases(case):
    assert grade(case["response"], case["gold"]).correct == case["correct"]


@pytest.mark.parametrize(
    ("response", "committed", "fallback"),
    [
        ("She has 5 + 3 = 8 apples.", None, "8"),
        ("It costs $1,250.50 in all.", None, "1,250.50"),
        ("So 10-3", None, None),
        ("It fell to -4.", None, "-4"),
        ("That leaves 3/4 of it", None, "3/4"),
        ("The answer is 8. That took 2 steps.", "8", "8"),
        ("The answer is: Tom has 8 apples.", "8", "8"),
        ("The answer is 5 + 3 = 8 apples.", "8", "8"),
        ("The answer is $18, since 9 * 2 = 18 and not 20.", "$18", "$18"),
        ("**Final Answer:**\n\n$x^2$", "x^2", "x^2"),
        ("The answer is as follows:\n3 + 4 = 7", None, "7"),
        ("#### Step 1\nAdd 2 and 3 to get 5", None, "5"),
        ("\\boxed{7}. I checked 2 times, and the answer is correct.", "7", "7"),
        ("The roots are $\\boxed{2}$ and $\\boxed{3}$.", "2, 3", "2, 3"),
        ("Put it in \\boxed{}. It is 4.", None, "4"),
        ("The answer is \\boxed{7}. No wait, that's wrong.", None, None),
        ("<think>It is 7", None, None),
        ("22 more float than not\n#### 22", "22", "22"),
        ("<think>So it is \\boxed{7}.</think>\n", None, "7"),
        ("<think>6?</think><boxed>7</boxed>", "7", "7"),
        ("No idea.", None, None),
    ],
)
def test_extraction_modes(response, committed, fallback):
    assert grade(response, "0").answer == committed
    assert grade(response, "0", extract="last-number").answer == fallback


def test_thinking_that_the_prompt_opened_must_close():
    assert grade("\\boxed{2}", "2", opens_thinking=True).status == "no_answer"
    assert grade("\\boxed{3}</think>\\boxed{2}", "2", opens_thinking=True).correct


@pytest.mark.parametrize(
    ("gold", "answer", "same"),
    [
        ("1000", "1,000", True),
        ("18", "\\$18.00", True),
        ("-4", "-2^2", True),
        ("2.5", "2 1/2", True),
        ("0.3333333333333333", "1/3", True),
        ("0.30000000000000004", "0.3", True),
        ("1/3", "0.33", False),
        ("0.35", "35%", True),
        ("35", "35%", True),
        ("3500", "35%", False),
        ("6000000", "6 million", True),
        ("5 cm", "5 centimeters", True),
        ("5 cm", "5 km", False),
        ("15\\mbox{ cm}^2", "15 square centimeters", True),
        ("15\\mbox{ cm}^2", "15\\text{ cm}^3", False),
        ("52_8", "52_{8}", True),
        ("52_8", "52_9", False),
        ("1, 2", "2 and 1", True),
        ("12", "1, 2", False),
        ("True", "yes", True),
    ],
)
def test_arithmetic_is_settled_without_the_worker(gold, answer, same):
    assert equivalent(gold, answer, symbolic=lambda *_: pytest.fail("asked the worker")) == same


@pytest.mark.parametrize(
    ("gold", "answer", "same"),
    [
        ("2", "2m", False),
        ("2 n", "n+n", True),
        ("10^{-9}\\pi", "10^{-10}\\pi", False),
        ("\\pi", "3.141593", True),
    ],
)
def test_algebra(gold, answer, same):
    assert grade(f"\\boxed{{{answer}}}", gold).correct == same


@given(st.fractions(max_denominator=1000), st.fractions(max_denominator=1000))
def test_exact_arithmetic(a: Fraction, b: Fraction):
    assert exact_value(f"\\frac{{{a.numerator}}}{{{a.denominator}}} - ({b})^2 \\times 3") == a - b**2 * 3


PIECES = [
    *"0129+-^!.,=<(){}[]$% e",
    "\\frac",
    "\\overline{",
    "\\text{",
    "\\pm",
    "\\le",
    "x",
    " or ",
    "²",
    "٣",
]


@given(*[st.lists(st.sampled_from(PIECES), max_size=12).map("".join)] * 2)
def test_the_comparison_never_crashes_and_tells_a_text_from_a_word_that_it_lacks(gold, answer):
    same = partial(equivalent, gold, symbolic=lambda *_: False)
    assert isinstance(same(answer), bool)
    assert same(f" {gold} ")
    assert not same("zebra")


def test_grading_works_from_many_threads():
    with ThreadPoolExecutor(4) as pool:
        verdicts = pool.map(lambda n: grade(f"\\boxed{{\\sqrt{{{n}}}}}", "2\\sqrt2").correct, range(4, 12))
    assert list(verdicts) == [n == 8 for n in range(4, 12)]


@pytest.mark.parametrize("forks", [True, False])
@pytest.mark.parametrize(
    ("failure", "status"),
    [("time.sleep(60)", "timeout"), ("sys.exit()", "error"), ("os._exit(1)", "error"), ("1 / 0", "error")],
)
def test_a_worker_that_hangs_or_dies_is_counted_apart_and_replaced(
    tmp_path, monkeypatch, failure, status, forks
):
    (tmp_path / "flaky.py").write_text(
        f"import os, sys, time\ndef load():\n    return lambda gold, answer: answer != 'z' or {failure}"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(verifier, "_algebra", WorkerPool("flaky:load", forks=forks))
    failed = grade("\\boxed{z}", "x")
    assert (failed.status, failed.correct) == (status, False)
    assert grade("\\boxed{y}", "x").correct


def test_the_real_worker_survives_its_own_time_out():
    with pytest.raises(TimeoutError):
        verifier._algebra.call(0.001, "(x+y+z+1)^{60}", "(x+y+z+2)^{60}")
    worker = verifier._algebra._idle[-1]
    assert verifier._algebra.call(30, "x+x", "2x")[0]
    assert verifier._algebra._idle[-1] is worker


def test_a_comparison_of_long_lists_gives_up_in_time():
    numbers = [str(number) for number in range(250)]
    found = grade(
        f"\\boxed{{{','.join(numbers[::-1])}}}", ",".join(numbers), settings={"verifier.timeout": 0.001}
    )
    assert found.status == "timeout"


@pytest.mark.parametrize("answer", ["9^{9^{9^9}}", "(10^{9})!", "1e999999999", "2^{" * 99 + "2" + "}" * 99])
def test_explosive_expressions_are_refused_by_size(answer):
    assert not equivalent("7", answer, symbolic=lambda *_: pytest.fail("asked the worker"))


WORDS = [
    "\\boxed{",
    "\\boxed ",
    "<answer>",
    "</answer>",
    "<think>",
    "</think>",
    "####",
    "The answer is ",
    "\n",
    " not ",
]


@settings(max_examples=400)
@given(st.lists(st.sampled_from(PIECES + WORDS) | st.text(max_size=2), max_size=20).map("".join))
def test_extraction_never_crashes_or_invents_a_digit(response):
    for mode in ("committed", "last-number"):
        assert {c for c in extract_answer(response, mode) or "" if c.isdigit()} <= set(response)
        if "\\boxed" not in response:
            assert extract_answer(f"{response}\n\n{'Then we add them all up. ' * 3}\\boxed{{7}}", mode) == "7"
