"""Chat logs and prompts alone: which logged reply is a gold, and what is read where none is."""

import json

import pytest
from support import write_jsonl

from tersely import InputError
from tersely.data.columns import Columns
from tersely.data.loading import read_problems
from tersely.verifiers.catalogue import build_verifier

QUESTION = [{"role": "system", "content": "Be kind."}, {"role": "user", "content": "And now?"}]


def said(reply):
    return {"role": "assistant", "content": reply}


SHAPES = {
    "messages": lambda reply: {"messages": [*QUESTION, said(reply)]},
    "columns": lambda reply: {"prompt": QUESTION, "response": reply},
    "calls": lambda reply: {
        "request": {"model": "m", "messages": QUESTION},
        "response": {"choices": [{"index": 0, "message": said(reply)}]},
    },
}


@pytest.fixture
def read(tmp_path):
    def run(rows, verifier="math", gold="data", **columns):
        path = str(write_jsonl(tmp_path / "log.jsonl", rows))
        return read_problems(
            path, Columns(**columns), purpose="train", verifier=build_verifier(verifier), gold=gold
        )

    return run


GOLDS = {
    "4": "4",
    "-3/4": "-3/4",
    "x^2 + 1": "x^2 + 1",
    "18 dollars": "18 dollars",
    "B": "B",
    "Yes": "Yes",
    "<think>Is it 5? No.</think>\n\n7": "7",
    "<think>The answer is 5.</think>So it is \\boxed{\\frac{1}{2}}.": "\\frac{1}{2}",
    "Add them up.\n#### 72": "72",
    "First we add. The answer is 12 apples.": "12 apples",
    "The answer is about 3.5.": "3.5",
    "I think so. The answer is yes.": "yes",
    "It lies on the Seine.\nAnswer: Paris": "Paris",
    "It is \\boxed{\\text{no real roots}}.": "\\text{no real roots}",
}
NO_GOLDS = [
    "The answer is in your inbox.",
    "The answer is attached.",
    "The answer is in section 3 of the manual.",
    "Answer: please write to our support team",
    "<think>They want a refund.</think>Sure, I can help with that.",
    "<think>The answer is \\boxed{4}, but",
    "<think>It is \\boxed{4}.</think>",
    "Your order 1234 has shipped.",
    "Order 1234 has shipped",
    "1. Restart it.\n2. Wait.",
    "3 of our agents will call you back today.",
    "您的订单已经发货了",
    "Thank you!",
    "...",
]


@pytest.mark.parametrize("shape", SHAPES)
def test_a_logged_reply_is_a_gold_only_where_it_commits_to_a_short_answer(read, shape):
    reading = read([SHAPES[shape](reply) for reply in [*GOLDS, *NO_GOLDS]])
    assert [problem.gold for problem in reading.problems] == [*GOLDS.values()]
    assert all(list(problem.messages) == QUESTION for problem in reading.problems)
    assert ["logged reply is no gold" in row.reason for row in reading.rejected] == [True] * len(NO_GOLDS)
    assert all(flag in reading.doubts[0] for flag in ("--gold self", "--verifier judge"))


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(
    ("verifier", "reply", "gold"),
    [
        ("exact", "<think>About money.</think>\n\nbilling", "billing"),
        ("json", '<think>{"a": 0}</think>```json\n{"a": 1}\n```', '{"a": 1}'),
    ],
)
def test_other_verifiers_take_a_reply_of_their_own_form(read, shape, verifier, reply, gold):
    reading = read([SHAPES[shape](reply), SHAPES[shape]("The answer is in your inbox.")], verifier)
    assert ([problem.gold for problem in reading.problems], reading.logged_replies) == ([gold], 1)


@pytest.mark.parametrize("shape", SHAPES)
def test_a_judge_takes_any_reply_without_its_thinking(read, shape):
    rows = [SHAPES[shape]("<think>Hm.</think>It is in your inbox.")]
    assert read(rows, {"kind": "judge", "model": "m"}).problems[0].gold == "It is in your inbox."


@pytest.mark.parametrize("columns", [{"trust_replies": True}, {"answer": "response"}])
def test_the_user_may_vouch_for_the_replies(read, columns):
    rows = [SHAPES["columns"](reply) for reply in ("4", "5", "next Tuesday")]
    assert [problem.gold for problem in read(rows, **columns).problems] == ["4", "5", "next Tuesday"]


@pytest.mark.parametrize("verifier", ["math", "exact", "json", "tool-call", {"kind": "judge", "model": "m"}])
@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "Hello?"},
        {"prompt": "Hello?", "answer": ""},
        {"messages": QUESTION},
        {"custom_id": "a", "body": {"model": "m", "messages": QUESTION}},
        {"request": {"messages": QUESTION}, "response": {"choices": [{"message": said(None)}]}},
    ],
)
def test_prompts_alone_are_read_where_golds_are_optional_and_else_name_the_way_on(read, verifier, row):
    (problem,) = read([row], verifier, "either").problems
    assert (problem.gold, problem.self_gold) == ("", True)
    with pytest.raises(InputError, match=r"--gold self.*--verifier judge"):
        read([row], verifier)


def test_golds_that_are_only_faulty_are_not_passed_over(read):
    with pytest.raises(InputError, match="unbalanced braces"):
        read([{"question": "Why?", "answer": "\\frac{1"}], gold="either")


def test_with_self_golds_the_datas_own_are_never_read(read):
    rows = [{"question": "Which?", "choices": ["up", "down"], "answer": gold} for gold in ("A", "?", None)]
    problems = read(
        [*rows, {"question": "2+2?", "answer": "4", "target": json.dumps(5)}], gold="self"
    ).problems
    assert [(problem.gold, len(problem.choices)) for problem in problems] == [("", 2)] * 3 + [("", 0)]
