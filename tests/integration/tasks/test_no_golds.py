"""Whole commands on prompts alone."""

import json
import random
import re

import pytest
from chat_server import completion
from support import build_literate_model, outcome, read_jsonl, write_jsonl

import tersely
from tersely import InputError, ServiceError
from tersely.evaluation import votes as vote

SMALL = {"hardware.precision": "fp32", "eval.max_tokens": 12, "eval.samples": 2, "eval_every": 2}


@pytest.fixture(scope="module")
def prompts(tmp_path_factory):
    rows = [{"prompt": f"{number:b}+1=?"} for number in range(48)]
    return write_jsonl(tmp_path_factory.mktemp("data") / "prompts.jsonl", rows)


@pytest.fixture(scope="module")
def literate(tmp_path_factory):
    return build_literate_model(tmp_path_factory.mktemp("literate"))


@pytest.fixture(scope="module")
def wordy(tiny, prompts, tmp_path_factory):
    """A model that mostly takes long to reach 2, and says only that when it is told "uu"."""
    replies = [("", "0=0=0=2"), ("", "0=0=0=2"), ("", "0=0=0=3"), ("", "0=0=0=1"), ("", "2"), ("\n\nuu", "2")]
    rows = [
        {"question": row["prompt"] + told, "answer": 2, "solution": reply}
        for row in read_jsonl(prompts)
        for told, reply in replies
    ]
    folder, settings = tmp_path_factory.mktemp("wordy"), {"hardware.precision": "fp32", "report": False}
    lessons = write_jsonl(folder / "lessons.jsonl", rows)
    return tersely.sft(
        tiny(), lessons, folder / "run", epochs=3, lr=1e-2, profile="cpu", settings=settings
    ).model


@pytest.fixture
def no_report(monkeypatch):
    monkeypatch.setattr("tersely.shortening.final_test.write_report", lambda *_: None)  # it takes seconds


def sure_of(share, answer=lambda number: number % 7):
    """A served model that gives a prompt's own answer so often, and else one of many others."""

    def respond(body):
        number, draw = int(body["messages"][-1]["content"][:-4], 2), random.Random(body["seed"])
        said = answer(number) if draw.random() < share else draw.randrange(100, 10**6)
        status, reply, headers = completion(f"\\boxed{{{said}}}", tokens=20, reasoning_content="Hm.")
        reply["usage"]["completion_tokens_details"] = {"reasoning_tokens": 15}
        return status, reply, headers

    return respond


@pytest.fixture
def served(server, prompts, tmp_path):
    def run(out, respond, **options):
        server.respond, settings = respond, {"vote.samples": 5} | options.pop("settings", {})
        options = {"samples": 2, "url": server.url, "settings": settings} | options
        return tersely.evaluate("served", prompts, tmp_path / out, **options)

    return run


def test_eval_on_prompts_alone_gives_lengths_thinking_and_agreement_on_fresh_samples(
    server, prompts, cli, tmp_path
):
    server.respond = sure_of(0.5)
    flags = ("--model", "served", "--url", server.url, "--data", prompts, "--out", tmp_path / "eval")
    status, out, err = cli("eval", *flags, "--samples", 2, "--set", "vote.samples=3")
    assert status == 0, err
    assert re.search(r"Self-agreement +\d", out)
    assert re.search(r"Thinking +75%", out)
    assert "Pass@" not in out
    seeds = [request["seed"] for request in server.requests]
    assert len(set(seeds)) == len(seeds) == 48 * (3 + 2)
    summary = json.loads((tmp_path / "eval/summary.json").read_text())
    # Half of the votes are unclear, and those problems count too: their own samples would score higher.
    assert (summary["measure"], summary["problems"], summary["mean_tokens"]) == ("agreement", 48, 20)
    assert 12 < summary["no_majority"] < 36
    assert 0.15 < summary["pass_at_1"] < 0.45


def test_compare_scores_both_models_against_the_first_ones_answers(served, tmp_path):
    served("before", sure_of(0.8))
    served("again", sure_of(0.8), seed=1)
    same = tersely.compare(tmp_path / "before", tmp_path / "again", cut=0, max_loss=20)
    assert same.accuracy_change_ci[0] < 0 < same.accuracy_change_ci[1]
    assert (same.measure, "accuracy" in same.reason.lower()) == ("agreement", False)

    changed = sure_of(1, answer=lambda number: number % 7 if number % 4 == 0 else -1)
    assert served("own", changed).pass_at_1 == 1
    given = served("given", changed, gold=tmp_path / "before")
    for after in ("own", "given"):
        verdict = tersely.compare(tmp_path / "before", tmp_path / after, cut=0)
        assert (verdict.verdict, verdict.accuracy_after) == ("fail", given.pass_at_1)
    assert 0.2 < given.pass_at_1 <= 0.25


def test_golds_that_cannot_be_shared_are_refused_with_the_fix(served, tmp_path):
    own = {"verifier": lambda reply, row: reply == row["gold"], "gold": "self", "limit": 4}
    own["settings"] = {"verifier.isolation": "none"}
    served("before", sure_of(1), **own)
    served("after", sure_of(1, answer=lambda _: -1), **own)
    with pytest.raises(InputError, match=r"Evaluate the second with --gold .*before"):
        tersely.compare(tmp_path / "before", tmp_path / "after")
    with pytest.raises(InputError, match="has no gold for 4 of the problems"):
        served("more", sure_of(1), **own | {"gold": tmp_path / "before", "limit": 8})
    with pytest.raises(InputError, match="are for the verifier"):
        served("maths", sure_of(1), gold=tmp_path / "before")
    with pytest.raises(InputError, match="'slef' is no source of golds"):
        served("typo", sure_of(1), gold="slef")
    with pytest.raises(InputError, match="grades by tests"):
        served("code", sure_of(1), gold="self", verifier="python")


def test_an_original_that_never_agrees_with_itself_cannot_be_passed(served, tmp_path):
    served("before", lambda _: completion("Gladly.", tokens=50), limit=20)
    served("after", lambda _: completion("No.", tokens=2), limit=20)
    verdict = tersely.compare(tmp_path / "before", tmp_path / "after", max_loss=50)
    assert (verdict.verdict, "agrees with itself only 0.0%" in verdict.reason) == ("inconclusive", True)


def test_an_interrupted_vote_goes_on_where_it_was(served, server, caplog, tmp_path):
    def failing(body):
        return (400, {}, {}) if len(server.requests) > 150 else sure_of(0.6)(body)

    with pytest.raises((ServiceError, InputError)):
        served("broken", failing)
    with (file := tmp_path / "broken/.votes.jsonl").open("a") as votes:
        counted = len(read_jsonl(file))
        votes.write('{"id": "9", "go')
    served("broken", sure_of(0.6))
    assert counted > 10
    assert re.findall(r"for (\d+) prompts", caplog.text) == ["48", str(48 - counted)]
    served("whole", sure_of(0.6))
    assert read_jsonl(tmp_path / "broken/samples.jsonl") == read_jsonl(tmp_path / "whole/samples.jsonl")


def test_check_reads_a_log_as_prompts_and_says_what_to_do(literate, cli, tmp_path):
    turns = [{"role": "user", "content": "Where is it?"}]
    turns.append({"role": "assistant", "content": "<think>Mail.</think>The answer is in your inbox."})
    log = write_jsonl(tmp_path / "log.jsonl", [{"messages": turns}])
    status, out, _ = cli("check", "--data", log, "--model", literate, "--max-tokens", 8)
    assert status == 0
    assert all(words in out for words in ("1 prompts without golds", "Self-agreement", "Thinking", "--gold"))
    found = tersely.check(log)
    assert (found.measure, found.preview) == ("agreement", [{"question": "Where is it?", "answer": ""}])
    with pytest.raises(InputError, match=r"--gold self.*--verifier judge"):
        tersely.shorten(literate, log, tmp_path / "run")


def test_training_takes_the_clear_majorities_and_votes_only_once(train, wordy, prompts, monkeypatch):
    settings = {"vote.problems": 30, "eval.max_tokens": 8}
    options = {"model": wordy, "data": prompts, "gold": "self", "settings": settings}
    whole = train("whole", steps=3, **options)
    votes = {row["id"]: row for row in read_jsonl(whole.folder / "votes.jsonl")}
    clear = {name: row["gold"] for name, row in votes.items() if 2 * row["votes"] > row["samples"]}
    assert 0 < len(clear) < len(votes) == 30
    assert {(row["id"], row["gold"]) for row in read_jsonl(whole.folder / "rollouts.jsonl")} <= {
        *clear.items()
    }
    record = json.loads((whole.folder / "run.json").read_text())
    assert record["left_out"][-1]["problems"] == record["vote"]["no_majority"] == 30 - len(clear)

    with monkeypatch.context() as patch:
        patch.setattr("tersely.trainer.loop.Engines", None)
        with pytest.raises(AttributeError):  # after the vote, and before any step
            train("broken", **options)
    monkeypatch.setattr(vote.Vote, "_hold", None)
    assert len(tersely.train(None, None, whole.folder.with_name("broken"), resume=True).metrics) == 2
    resumed = train(
        "broken", model=wordy, data=prompts, steps=3, resume=True, settings={"eval.max_tokens": 16}
    )
    assert outcome(resumed) == outcome(whole)


def test_training_without_any_majority_names_the_cause(train, prompts):
    with pytest.raises(InputError, match=r"no clear majority on any of 32.*--extract last-number.*judge"):
        train(data=prompts, gold="self", extract="committed", settings={"eval.max_tokens": 4})


def test_shorten_speaks_of_agreement_and_never_of_accuracy(wordy, prompts, cli, caplog, tmp_path):
    settings = [f"--set={key}={value}" for key, value in SMALL.items()]
    flags = ("--model", wordy, "--data", prompts, "--out", tmp_path / "run", "--gold", "self", "--steps", 2)
    status, out, err = cli("shorten", *flags, "--extract", "last-number", "--lr", 3e-3, *settings)
    verdict = json.loads((tmp_path / "run/verdict.json").read_text())
    assert (status, verdict["measure"], verdict["problems"]) == (3, "agreement", 30), err
    assert verdict["no_majority"] > 0 < verdict["accuracy_before"]
    assert [entry["part"] for entry in verdict["left_out"]] == ["training"]
    page, card = ((tmp_path / "run" / name).read_text() for name in ("report.html", "model/README.md"))
    for text in (out, "".join(caplog.messages), page, card):
        assert "agreement" in text.lower()
        assert "accuracy" not in text.lower().replace(str(tmp_path).lower(), "")
    assert cli("shorten", "--resume", *flags[:6])[1] == out


def test_a_log_of_free_text_reaches_a_verdict_with_a_judge_in_both_orders(
    literate, server, no_report, tmp_path
):
    def conversation(number):
        said = (
            ("system", f"Shop {number % 3}."),
            ("user", "Hi"),
            ("assistant", "Hello!"),
            ("user", f"Order {number}?"),
        )
        return [{"role": role, "content": text} for role, text in (*said, ("assistant", "It is on its way."))]

    def shown(body):
        return dict(re.findall(r"<(\w+)-\w+>\n(.*?)\n</\1-", body["messages"][0]["content"], re.DOTALL))

    def judge(body):
        """It passes every reply that is no longer than its reference, so one order alone would pass half."""
        texts = shown(body)
        return completion(f"Verdict: {len(texts.get('reply', '')) <= len(texts.get('answer', ''))}")

    server.respond = judge
    log = write_jsonl(tmp_path / "log.jsonl", [{"messages": conversation(number)} for number in range(24)])
    settings = SMALL | {
        "eval.max_tokens": 150,
        "eval.samples": 1,
        "verifier.model": "judge",
        "verifier.url": server.url,
        "columns.turns": "last",
    }
    options = {"steps": 1, "prompts": 2, "group_size": 4, "max_tokens": 150, "settings": settings}
    proof = tersely.shorten(literate, log, tmp_path / "run", gold="self", verifier="judge", **options)
    assert (proof.measure, proof.problems) == ("agreement", 11)
    asked = [texts for texts in map(shown, server.requests) if texts]
    pairs = {(texts["answer"], texts["reply"]) for texts in asked}
    assert pairs == {(second, first) for first, second in pairs} != set()
    assert all(re.match(r"system: Shop \d.*Hello!.*Order \d+\?", t["conversation"], re.DOTALL) for t in asked)
    judged = [
        row for row in read_jsonl(proof.folder / "test/before/samples.jsonl") if row["gold"] and row["answer"]
    ]
    assert all(row["correct"] == (len(row["answer"]) == len(row["gold"])) for row in judged)
    assert any(len(row["answer"]) < len(row["gold"]) for row in judged)


def test_distillation_learns_unasked_what_the_model_does_when_asked(wordy, train, prompts):
    options = {"model": wordy, "data": prompts, "recipe": "distill", "group_size": 1, "prompts": 16}
    options["settings"] = {"loss.instruction": "uu", "loss.refresh_every": 4}
    run = train("whole", steps=12, **options)
    first, last = run.metrics[0], run.metrics[-1]
    assert first["mean_tokens"] > 5 > 4 > last["mean_tokens"]
    assert (first["accuracy"], first["informative"]) == (None, None)
    assert not (run.folder / "votes.jsonl").exists()
    train("broken", steps=5, **options)
    assert outcome(train("broken", steps=12, resume=True, **options)) == outcome(run)


def test_shorten_takes_distillation_and_votes_only_on_what_it_tests(tiny, prompts, no_report, tmp_path):
    options = {"recipe": "distill", "steps": 2, "max_tokens": 12, "extract": "last-number", "settings": SMALL}
    proof = tersely.shorten(tiny(), prompts, tmp_path / "run", **options)
    split = json.loads((proof.folder / "split.json").read_text())
    assert {row["id"] for row in read_jsonl(proof.folder / "votes.jsonl")} == {
        *split["validation"],
        *split["test"],
    }
    assert (proof.measure, proof.left_out) == ("agreement", [])
    assert {(row["max_tokens"], row["groups"]) for row in read_jsonl(proof.folder / "metrics.jsonl")} == {
        (12, 32)
    }


def test_distillation_asks_no_judge_and_warns_of_rewards_that_it_cannot_learn(train, server, caplog):
    settings = {"verifier.model": "judge", "verifier.url": server.url, "rewards.overlong": True}
    (row,) = train(recipe="distill", steps=1, verifier="judge", settings=settings).metrics
    assert (len(server.requests), row["updates"]) == (1, 1)  # the one that tries the server
    assert "only logged: overlong" in caplog.text


def test_a_run_of_format_version_2_keeps_the_logged_replies_that_it_took(train, tmp_path):
    rows = [
        {"prompt": f"{number:b}=?", "response": ("2", "It is 2 again")[number % 2]} for number in range(4)
    ]
    log = write_jsonl(tmp_path / "log.jsonl", rows)
    path = train(data=log, steps=1, settings={"columns.trust_replies": True}).folder / "run.json"
    record = json.loads(path.read_text()) | {"format_version": 2}
    del record["config"]["columns"]["trust_replies"], record["config"]["gold"], record["config"]["vote"]
    path.write_text(json.dumps(record))
    assert len({row["id"] for row in read_jsonl(train(data=log, resume=True).folder / "rollouts.jsonl")}) == 4
