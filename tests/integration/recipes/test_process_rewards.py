import json
import re
import subprocess
import sys
from dataclasses import replace

import pytest
from chat_server import completion
from support import groups_of, make_group, read_jsonl, write_jsonl

import tersely
from tersely import InputError
from tersely.algorithms.process_mining.labeller import Labelling
from tersely.algorithms.process_rewards import Format
from tersely.api import label
from tersely.core.errors import ServiceError

SOLUTION = """<think>
To find the hypotenuse, we need both legs.

Let x be its length.
By the Pythagorean theorem:
\\[
x^2 = 3^2 + 4^2
\\]
x = 5
Check: 9 + 16 = 25.
So the answer is 5.
</think>
It is 5."""


def number_the_lines(body):
    count = len(re.findall(r"^\d+: ", body["messages"][0]["content"], re.MULTILINE)) or 1
    return completion("\n".join(f"**{n}.** justify step" for n in range(1, count + 1)))


def test_each_line_of_the_thinking_gets_an_activity():
    assert tersely.conformance(SOLUTION, "").student == (
        "Start Problem",
        "Change of Variable",
        *["Apply Theorem"] * 4,
        "Simplify Expression",
        "Check Validity",
        "Conclude Final Result",
    )


def test_a_users_activities_are_found_by_their_cues():
    settings = {"activities": {"Read": ["given"], "Code": ["def ", "f(x)"], "Check Validity": []}}
    found = tersely.conformance("Hm.\n1. Def main, as given\nreturn\nVerify it", "", settings=settings)
    assert found.student == ("Read", "Code", "Code", "Check Validity")
    with pytest.raises(InputError, match="no cue for 'Read'"):
        Labelling.parse({"activities": ["Read", "Code"]})


@pytest.mark.parametrize(
    "invalid", ["1: Justify Step", "1: Justify Step\n2: Dance", "2: End Problem\n1: End Problem", "Sure!"]
)
def test_a_chat_labellers_replies_are_validated_and_cached(server, invalid):
    server.script, server.respond = [completion(invalid)], number_the_lines
    settings = {"labeller": {"model": "m", "url": server.url, "concurrency": 1}, "lines_a_call": 2}
    for _ in range(2):
        assert tersely.conformance("a\nb\nc", ["x"], settings=settings).student == ("Justify Step",) * 3
    assert len(server.requests) == 3


def test_format_knows_what_the_prompt_opened():
    def scores(prefix, texts, **options):
        group = make_group([0] * len(texts), reply_prefix=prefix)
        rollouts = tuple(replace(r, text=text) for r, text in zip(group.rollouts, texts, strict=True))
        return Format(**options).score(replace(group, rollouts=rollouts))

    texts = ["a</think>b", "<think>a</think>b", "<think>a", "a</think><think>", "b"]
    assert scores("a:<think>\n", texts) == [1, 1, 0, 0, 0]
    assert scores("a:", texts) == [0, 1, 0, 0, 0]
    assert scores("[T]", ["a[/T]b", "a</think>"], tags=("[T]", "[/T]")) == [1, 0]


def test_pm4grpo_sums_three_rewards_and_only_centres_them(train, worked):
    for group in groups_of(train(data=worked, recipe="pm4grpo")):
        mean = sum(row["reward"] for row in group) / 8
        for row in group:
            score = tersely.conformance(row["response"], "=2").score
            assert row["reward"] == pytest.approx(row["rewards"]["format"] + row["correct"] + score)
            assert row["advantage"] == pytest.approx(row["reward"] - mean)


def test_a_constant_format_term_is_reported(train, worked, caplog):
    run = train(data=worked, recipe="pm4grpo", settings={"rewards.format.tags": ["[T]", "[/T]"]})
    assert "format" in run.metrics[0]["constant_rewards"]
    assert caplog.text.count("'format' is constant at 0") == 1


def test_data_with_no_teacher_is_refused_before_a_model_loads(train, monkeypatch, caplog):
    train("optional", recipe="pm4grpo", settings={"rewards.conformance.optional": True})
    assert "conformance is left out" in caplog.text
    monkeypatch.setattr("tersely.trainer.engines.load_model", None)
    with pytest.raises(InputError, match="tersely label --teacher"):
        train(recipe="pm4grpo")


def test_a_labellers_failures_are_counted_apart_from_zeros(train, server, tmp_path):
    server.respond = lambda body: (
        completion("?") if "3" in body["messages"][0]["content"] else number_the_lines(body)
    )
    rows = [{"question": "1+1?", "answer": 2, "teacher_trace": ["Justify Step"]}]
    settings = {"rewards.conformance.labeller": {"model": "m", "url": server.url}}
    run = train(data=write_jsonl(tmp_path / "d.jsonl", rows), recipe="pm4grpo", steps=1, settings=settings)
    rows = read_jsonl(run.folder / "rollouts.jsonl")
    assert run.metrics[0]["conformance_failures"] > 0
    assert run.metrics[0]["conformance_zeros"] == sum(row["rewards"]["conformance"] == 0 for row in rows)


def test_labelled_data_trains_like_the_original(train, worked, tmp_path):
    result = tersely.label(worked, tmp_path / "new" / "labelled.jsonl")
    assert (result.problems, result.labelled) == (10, 10)
    runs = [train(name, data=data, recipe="pm4grpo") for name, data in (("a", worked), ("b", result.file))]
    assert groups_of(runs[0]) == groups_of(runs[1])
    with pytest.raises(InputError, match="not among the reward's activities"):
        train(
            data=result.file,
            recipe="pm4grpo",
            settings={"rewards.conformance.activities": {"A": ["a"], "B": ["b"]}},
        )


def test_a_teacher_writes_correct_solutions_and_labelling_resumes(sums, server, tmp_path, monkeypatch):
    def run():
        settings = {"teacher": {"cache": False, "max_failures": 1, "retries": 0, "concurrency": 1}}
        return tersely.label(
            sums, tmp_path / "out.jsonl", teacher="m", teacher_url=server.url, settings=settings
        )

    monkeypatch.setattr(label, "_MODEL_ROUND", 4)
    right = completion("1 + 1 = 2\n#### 2")
    server.script, server.respond = [completion("#### 3"), *[right] * 4], lambda _: (500, {}, {})
    with pytest.raises(ServiceError):
        run()
    with (tmp_path / ".out.jsonl.partial").open("a") as journal:
        journal.write('{"cut sh')
    server.respond = lambda body: completion(right[1]["choices"][0]["message"]["content"], tokens=77)
    assert run().labelled == 10
    asked = [body["messages"][0]["content"] for body in server.requests]
    assert (asked.count("1+1=?"), asked.count("2+0=?")) == (2, 1)
    assert {row["teacher_solution"] for row in read_jsonl(tmp_path / "out.jsonl")} == {"1 + 1 = 2\n#### 2"}
    server.respond = lambda _: (500, {}, {})
    assert run().labelled == 10


def test_label_never_overwrites_other_content(worked, sums, tmp_path):
    with pytest.raises(InputError, match="something other"):
        tersely.label(worked, worked)
    with pytest.raises(InputError, match="--teacher"):
        tersely.label(sums, tmp_path / "out.jsonl")


def test_the_command_prints_rows_or_explains_them_without_torch(tmp_path):
    def run(*flags):
        command = [sys.executable, "-X", "importtime", "-m", "tersely", "conformance", file, *flags]
        return subprocess.run(command, capture_output=True, text=True)

    rows = [{"student": list("abb"), "teacher": list("acb")}, {"student": SOLUTION, "teacher": SOLUTION}]
    file = write_jsonl(tmp_path / "pairs.jsonl", rows)
    done = run("--guarded")
    first, second = map(json.loads, done.stdout.splitlines())
    assert (first["tree"], first["deviations"], first["fitness"], second["score"]) == (
        "->(a, *(b, tau))",
        1,
        0.8,
        1,
    )
    assert " torch" not in done.stderr
    assert re.search(r"in this order.*\n *c +- +no place", run("--explain").stdout, re.S)
    write_jsonl(file, [*rows, {"student": [1], "teacher": []}])
    assert (run().returncode, run().stdout) == (2, "")


def test_the_shares_of_the_advantage_sum_to_one(train, worked):
    (metrics,) = train(recipe="pm4grpo", data=worked, steps=1, prompts=2).metrics
    assert metrics["conformance_failures"] == 0 < metrics["reward_conformance"]
    assert sum(
        metrics[f"advantage_share_{name}"] for name in ("correct", "format", "conformance")
    ) == pytest.approx(1)
