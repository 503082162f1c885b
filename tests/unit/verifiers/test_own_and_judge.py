"""A user's function or class, and a judge."""

import threading
from functools import partial

import numpy as np
import pytest
from chat_server import completion
from support import write_jsonl

import tersely
from tersely import InputError
from tersely.parts import Grade

OWN = """
import asyncio, ctypes, os, re, sys
from tersely.parts import Grade, Verifier

def moody(reply, row):
    print("noise")
    act = {"raise": lambda: 1 / 0, "exit": sys.exit, "die": lambda: os._exit(0), "ask": input,
           "crash": lambda: ctypes.string_at(0), "hang": lambda: re.match("(a+)+$", "a" * 99 + "b")}
    return act[reply]() if reply in act else reply == row["wanted"]

class Longer(Verifier):
    than: int = 1

    async def verify(self, reply, problem):
        await asyncio.sleep(0)
        return len(reply) > self.than or Grade("wrong", reply, f"Write more than {self.than}.")

class Careful(Longer):
    def prepare(self, problem, folder):
        return problem.columns["needed"] and problem

def as_a_reward(prompts, completions, completion_ids):
    return []
"""


@pytest.fixture(scope="module")
def own(tmp_path_factory):
    (path := tmp_path_factory.mktemp("own") / "own.py").write_text(OWN)
    return path


def test_a_function_that_hangs_raises_or_exits_is_never_wrong(own, cli, tmp_path):
    expected = {"yes": "correct", "raise": "error", "exit": "error", "ask": "error", "die": "error"}
    expected |= {"crash": "error", "hang": "timeout", "no": "wrong", "<think>no</think> yes": "correct"}
    file = write_jsonl(tmp_path / "rows.jsonl", [{"wanted": "yes", "response": reply} for reply in expected])
    options = ["--set", "verifier.timeout=1", "--set", "verifier.concurrency=1"]
    status, out, _ = cli("grade", file, "--verifier", f"{own}:moody", *options)
    rows = [tersely.core.rows.parse_literal(line) for line in out.splitlines()]
    assert (status, [row["status"] for row in rows]) == (0, [*expected.values()])
    assert "ZeroDivisionError" in rows[1]["reason"]


@pytest.mark.parametrize(
    ("returned", "threshold", "status"),
    [
        (True, 5, "correct"),
        (False, 0, "wrong"),
        (None, 0, "wrong"),
        (np.True_, 5, "correct"),
        (0.99, 1, "wrong"),
        (0.5, 0.5, "correct"),
        (np.float32(2), 1, "correct"),
        ((0, "Too rude."), 1, "wrong"),
        (Grade("no_answer"), 1, "no_answer"),
        ("False", 1, "error"),
        (float("nan"), 1, "error"),
        ([0], 1, "error"),
    ],
)
def test_what_a_function_may_return(returned, threshold, status):
    async def check(reply, row):
        return returned

    settings = {"verifier.threshold": threshold, "verifier.isolation": "thread"}
    found = tersely.grade("text", verifier=check, settings=settings)
    assert found.status == status
    assert (found.reason == "Too rude.") == isinstance(returned, tuple)


def test_a_closure_runs_in_a_process_of_its_own():
    def crash_unless(wanted, reply, row):
        return reply == wanted or __import__("os")._exit(0)

    assert [tersely.grade(reply, verifier=partial(crash_unless, "a")).status for reply in "ab"] == [
        "correct",
        "error",
    ]


def test_a_function_that_cannot_be_pickled_runs_on_a_thread_with_the_same_limit(caplog):
    release = threading.Event()
    found = tersely.grade(
        "a", verifier=lambda reply, row: release.wait(30), settings={"verifier.timeout": 0.1}
    )
    release.set()
    assert found.status == "timeout"
    assert "runs on threads" in caplog.text


def test_a_class_has_options(own):
    found = tersely.grade("abc", verifier=f"{own}:Longer", settings={"verifier.than": 3})
    assert found == Grade("wrong", "abc", "Write more than 3.")
    made = tersely.plugins.user_code.load_object(f"{own}:Longer")(than=2)
    assert tersely.grade("abc", verifier=made, settings={"verifier.isolation": "thread"}).correct


@pytest.mark.parametrize(
    ("verifier", "settings", "message"),
    [
        ("sqll", {}, "Did you mean 'sql'"),
        ("OWN", {}, "FILE.py:NAME"),
        ("OWN:mody", {}, "Did you mean 'moody'"),
        ("OWN:as_a_reward", {}, r"function\(reply, row\).*--reward"),
        ("OWN:Careful", {}, r"prepare\(\) raised KeyError: 'needed'"),
        ("exact", {"verifier.treshold": 1}, "unknown key 'treshold'"),
        ("judge", {}, "a judge needs a model"),
    ],
)
def test_a_bad_verifier_gets_one_message(own, verifier, settings, message):
    with pytest.raises(InputError, match=message):
        tersely.grade("a", "a", verifier=verifier.replace("OWN", str(own)), settings=settings)


@pytest.fixture
def judge(server, waits):
    def run(review, reply="Paris", gold="Paris", row=None, **options):
        server.respond = lambda _: completion(review) if isinstance(review, str) else review
        settings = {"verifier": {"model": "judge", "url": server.url, "cache": False, **options}}
        return tersely.grade(reply, gold, row=row, verifier="judge", settings=settings)

    return run


@pytest.mark.parametrize(
    ("review", "status"),
    [
        ("It names the city.\n**Verdict:** Correct.", "correct"),
        ("Yes", "correct"),
        ('{"correct": true}', "correct"),
        ("Verdict: incorrect", "wrong"),
        ("Verdict: not correct", "wrong"),
        ("<think>Hm.</think>Verdict: correct. It names the city.", "correct"),
        ("**Verdict: incorrect**\nIt names another city.", "wrong"),
        ("Verdict: correct. Wait, that is another city.\nVerdict: incorrect", "wrong"),
        ('"Verdict: correct." is what the reply says.', "error"),
        ("Verdict: correct or incorrect is hard to say.", "error"),
        ("It names another city, so the verdict is incorrect.", "wrong"),
        ("It names the city, so the Verdict is: correct.", "correct"),
        ('The reply says "Verdict: correct".\nVerdict: incorrect', "wrong"),
        ("<think>Verdict: correct</think>No.", "wrong"),
        ('It says "Verdict: correct", and I wonder.', "error"),
        ("I would not call it correct", "error"),
        (completion("Verdict: correct", finish="length"), "error"),
        ((500, {}, {}), "error"),
    ],
)
def test_only_a_judges_closing_verdict_counts(judge, review, status):
    assert judge(review).status == status


def test_the_judge_sees_the_task_the_gold_the_rubrics_and_no_thinking(judge, server):
    row = {"question": "Capital?", "rubric": ["Names one city"]}
    found = judge(
        "It is rude.\nVerdict: incorrect", "<think>secret</think>Lyon {gold}", row=row, rubric="Is polite"
    )
    assert found.reason == "It is rude."
    ((message,),) = [request["messages"] for request in server.requests]
    assert all(
        text in message["content"] for text in ("Capital?", "Paris", "one city", "polite", "Lyon {gold}")
    )
    assert "secret" not in message["content"]
    assert judge("Verdict: correct", gold=None, row=row).correct
    assert judge("Verdict: correct", reply=" ").status == "no_answer"
    with pytest.raises(InputError, match="no gold and no rubric"):
        judge("Verdict: correct", gold=None, row={"question": "Capital?"})
