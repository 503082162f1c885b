import json
from collections import defaultdict
from contextlib import nullcontext
from dataclasses import replace
from itertools import pairwise
from unittest.mock import Mock

import pytest
import torch
from safetensors.torch import load_file
from support import read_jsonl, store_evaluation, write_jsonl

import tersely
from tersely import InputError
from tersely.config.schema import Goal, TrainConfig
from tersely.evaluation.evaluator import Evaluator
from tersely.evaluation.prospects import Prospect, Validation
from tersely.evaluation.stored import StoredEvaluation
from tersely.training.course import Course
from tersely.training.diagnosis import diagnose
from tersely.training.guide import GuidedStep

HOLDS = Prospect(0.0, 0.3, 0.6, 0.0, fell=False, short_enough=False)
MEETS = Prospect(0.1, 0.8, 0.99, 0.99, fell=False, short_enough=True)
FALLS = Prospect(-0.2, 0.9, 0.0, 1.0, fell=True, short_enough=True)


@pytest.fixture(scope="module")
def problems(tmp_path_factory):
    """160 problems, each of them twice, in other spacing."""
    rows = [{"question": f"{number:b}+1{gap}=?", "answer": 2} for gap in ("", " ") for number in range(160)]
    return write_jsonl(tmp_path_factory.mktemp("data") / "problems.jsonl", rows)


@pytest.fixture
def shorten(tiny, problems, tmp_path, monkeypatch):
    monkeypatch.setattr("tersely.workflows.proof.write_report", lambda *_: None)  # it takes seconds

    def run(out="run", *, data=problems, settings=None, **options):
        options = {"cut": 20, "max_loss": 5, "steps": 6, "lr": 3e-3, "extract": "last-number"} | options
        settings = {"hardware.precision": "fp32", "eval.max_tokens": 32, "eval_every": 2} | (settings or {})
        return tersely.shorten(tiny(), data, tmp_path / out, profile="cpu", settings=settings, **options)

    return run


@pytest.fixture
def foretell(monkeypatch):
    """Has validation say what the test wants, by the name of the evaluation."""
    return lambda script: monkeypatch.setattr(Validation, "prospect", lambda _, it: script[it.folder.name])


def weights(folder):
    return load_file(folder / "model.safetensors")


def stored(path):
    return json.loads(path.read_text())


def test_a_pass_is_about_the_saved_files_and_problems_that_nothing_else_saw(shorten, tmp_path):
    proof = shorten(steps=12)
    run, verdict = proof.folder, stored(proof.folder / "verdict.json")
    assert (proof.verdict, verdict["verdict"], proof.problems) == ("pass", "pass", 40)
    assert list(verdict["controls"]) == ["brief", "cut", "forced"]
    assert not (run / "candidates").exists()

    def seen(*logs):
        return {row["problem"].replace(" ", "") for log in logs for row in read_jsonl(log)}

    parts = (
        seen(run / "rollouts.jsonl"),
        seen(*run.glob("eval/*/samples.jsonl")),
        seen(run / "test/after/samples.jsonl"),
    )
    assert sum(map(len, parts)) == len(set.union(*parts))
    assert [len(stored(run / "split.json")[part]) for part in ("train", "validation", "test")] == [
        200,
        20,
        40,
    ]

    rows = read_jsonl(run / "test/after/samples.jsonl")
    test = write_jsonl(
        tmp_path / "test.jsonl", [{"question": row["problem"], "answer": 2} for row in rows[::4]]
    )
    options = {"max_tokens": 32, "extract": "last-number", "settings": {"hardware.precision": "fp32"}}
    tersely.evaluate(proof.model, test, tmp_path / "again", **options)
    again = tersely.compare(run / "test/before", tmp_path / "again", cut=20, max_loss=5)
    assert vars(again).items() <= vars(proof).items()


def test_a_missed_goal_exits_with_3_says_why_and_leaves_a_model(cli, tiny, problems, tmp_path):
    flags = ["--model", tiny(), "--data", problems, "--out", tmp_path / "run", "--extract", "last-number"]
    flags += ["--cut", 95, "--steps", 1, "--set", "eval.max_tokens=32"]
    status, out, _ = cli("shorten", *flags)
    assert status == 3
    assert all(
        words in " ".join(out.split()) for words in ("token cut falls short", "out of reach", "too small")
    )
    assert weights(tmp_path / "run/model")
    assert "How the model was chosen" in (tmp_path / "run/report.html").read_text()
    status, out, _ = cli("shorten", *flags, "--resume", "--json")
    assert (status, json.loads(out)["verdict"]) == (3, "fail")


def test_a_fall_restores_the_weights_and_the_best_is_kept_not_the_last(shorten, foretell, monkeypatch):
    foretell({"step-000002": HOLDS, "step-000004": FALLS, "step-000006": FALLS, "merge-000004": FALLS})
    after, steer = {}, GuidedStep.steer

    def watched(self, step, **options):
        steer(self, step, **options)
        after[step] = {name: tensor.clone() for name, tensor in self._learner.weights().items()}

    monkeypatch.setattr(GuidedStep, "steer", watched)
    proof = shorten()
    torch.testing.assert_close(after[4], after[2], rtol=0, atol=0)
    assert all(torch.equal(tensor, after[2][name]) for name, tensor in weights(proof.model).items())
    assert not any(torch.equal(tensor, after[0][name]) for name, tensor in weights(proof.model).items())
    limits = [row["max_tokens"] for row in read_jsonl(proof.folder / "metrics.jsonl")]
    assert limits[2] <= limits[1]
    assert limits[3] < limits[4]
    assert all(
        row["tokens"] <= limits[row["step"] - 1] for row in read_jsonl(proof.folder / "rollouts.jsonl")
    )


def test_a_merge_that_does_better_is_the_model(shorten, foretell, tiny):
    foretell({"step-000002": FALLS, "merge-000002": MEETS})
    proof = shorten(steps=2)
    assert stored(proof.folder / "search.json")["chosen"]["merged"]
    base = load_file(f"{tiny()}/model.safetensors")
    changed = torch.cat([(tensor != base[name]).flatten() for name, tensor in weights(proof.model).items()])
    assert changed.float().mean().item() == pytest.approx(0.25, abs=0.01)


@pytest.mark.parametrize("stop", ["step-000006", "merge-000004", "forced"])
def test_an_interrupted_run_ends_as_an_unbroken_one(shorten, foretell, monkeypatch, stop):
    foretell({"step-000002": HOLDS, "step-000004": FALLS, "step-000006": HOLDS, "merge-000004": FALLS})
    whole = shorten("whole")
    made, run = [], Evaluator.run

    def interrupted(self, policy, out, **options):
        made.append(out.name)
        if out.name == stop and made.count(stop) == 1:
            raise KeyboardInterrupt
        return run(self, policy, out, **options)

    monkeypatch.setattr(Evaluator, "run", interrupted)
    with pytest.raises(KeyboardInterrupt):
        shorten("broken")
    assert weights(whole.folder.with_name("broken") / "model")
    resumed = shorten("broken", resume=True)
    torch.testing.assert_close(weights(resumed.model), weights(whole.model), rtol=0, atol=0)
    for name in ("verdict.json", "search.json"):
        assert stored(resumed.folder / name) == stored(whole.folder / name)
    assert made.count("before") == 1


def test_a_stopped_run_can_be_told_to_end_where_it_is(shorten, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("tersely.training.loop.deferred_interrupts", lambda: nullcontext(Mock()))
        with pytest.raises(KeyboardInterrupt):
            shorten()
    assert stored(shorten(steps=1, resume=True).folder / "search.json")["chosen"]["step"] == 1


def test_the_test_counts_once(shorten, train, problems, monkeypatch):
    first = shorten(steps=1)
    monkeypatch.setattr(Evaluator, "run", None)
    assert shorten(steps=9, resume=True) == first
    for change in (
        {"cut": 10},
        {"settings": {"eval.samples": 8}},
        {"eval_data": problems.with_name("x.jsonl")},
    ):
        write_jsonl(problems.with_name("x.jsonl"), [{"question": "3?", "answer": 3}])
        with pytest.raises(InputError, match="Cannot resume"):
            shorten(resume=True, **change)
    with pytest.raises(InputError, match="`tersely shorten` began this run"):
        train(data=problems, resume=True)


def test_a_given_test_is_kept_out_of_training(shorten, problems, tmp_path, caplog):
    test = write_jsonl(tmp_path / "test.jsonl", read_jsonl(problems)[:30])
    proof = shorten(steps=1, eval_data=test)
    assert proof.problems == 30
    assert "the test has them too: 60" in caplog.text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"recipe": "dler-pipeline"}, "one stage"),
        ({"recipe": "sft"}, "one stage"),
        ({"cut": 0.7}, "Write 70 for 70%"),
        ({"settings": {"eval.control": "brief"}}, "every control itself"),
        ({"settings": {"split.test": 0.001}}, "too small to split"),
    ],
)
def test_bad_input_leaves_nothing(shorten, tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        shorten(**options)
    assert not (tmp_path / "run").exists()


def lengths(*correct, wrong=10):
    return [(tokens, True) for tokens in correct] + [(200, False)] * wrong


def test_the_limit_tightens_only_as_far_as_correct_responses_fit():
    course = Course.begin(lengths(*range(110, 210, 10)), cut=0.7, ceiling=1000)
    assert (course.limit, course.floor) == (140, 53)
    limits = []
    for correct in ([130] * 10, [], [10] * 10, [10] * 10, [10] * 10):
        course.advance(len(limits) + 1, HOLDS, lengths(*correct), last=False)
        limits.append(course.limit)
    assert limits == [130, 130, 91, 64, 53]
    assert Course.begin(lengths(*range(10, 50, 10), wrong=96), 0.9, 1000).limit == 40
    assert Course.begin(lengths(), 0.7, ceiling=150).limit == 150


def test_a_limit_that_failed_is_never_tried_again_and_three_falls_end_it():
    course = Course(limit=100, floor=10, ceiling=150)
    limits = []
    for step, prospect in enumerate((HOLDS, FALLS, HOLDS, FALLS, FALLS), 1):
        assert not course.finished
        course.advance(step, prospect, lengths(5), last=False)
        limits.append(course.limit)
    assert limits == [70, 100, 81, 100, 100]
    assert (course.finished, course.safe_step, course.best.prospect) == (True, 3, HOLDS)
    assert Course.from_state(json.loads(json.dumps(course.state()))) == course


def test_accuracy_ranks_before_length():
    order = [replace(FALLS, accuracy_change=-0.3), FALLS, HOLDS, replace(HOLDS, token_cut=0.5), MEETS]
    assert all(worse.rank < better.rank for worse, better in pairwise(order))


@pytest.mark.parametrize(
    ("right", "tokens", "test", "doubts"),
    [
        (50, 20, 5000, []),
        (50, 20, 200, ["The test is too small"]),
        (50, 100, 5000, ["The goal may be out of reach"]),
        (1, 20, 5000, ["The goal may be out of reach", "The original is right"]),
    ],
)
def test_doubts_before_training(tmp_path, right, tokens, test, doubts):
    original = store_evaluation(tmp_path / "e", [[n < right, 0] for n in range(100)], [[tokens, 200]] * 100)
    found = Validation(original, Goal(), test, 4).doubts()
    assert [doubt[: len(start)] for doubt, start in zip(found, doubts, strict=True)] == doubts


def test_one_lucky_short_response_does_not_make_a_goal_reachable(tmp_path):
    tokens = [[5 if n == 0 else 120, 120] for n in range(100)]
    original = store_evaluation(tmp_path / "e", [[n < 10, 0] for n in range(100)], tokens)
    assert "only 1 of the original's 10 correct" in Validation(original, Goal(), 5000, 4).doubts()[0]


@pytest.mark.parametrize(
    ("right", "fell", "sure"), [(80, False, True), (48, False, False), (35, True, False)]
)
def test_noise_is_no_fall(tmp_path, right, fell, sure):
    before = store_evaluation(tmp_path / "a", [[n < 50] for n in range(100)], [[100]] * 100)
    after = store_evaluation(tmp_path / "b", [[20 <= n < 20 + right] for n in range(100)], [[10]] * 100)
    prospect = Validation(before, Goal(), 1000, 4).prospect(StoredEvaluation(after))
    assert (prospect.fell, prospect.chance > 0.95) == (fell, sure)


@pytest.mark.parametrize("groups", [{"groups_all_correct": 8}, {"groups_all_wrong": 8, "truncated": 1.0}])
def test_advice_names_max_tokens_only_where_it_is_the_limit_in_force(groups):
    config = TrainConfig(model="m", data="d", profile="cpu", recipe="dler", max_tokens=256)
    row = defaultdict(int, groups=8, **groups)

    def advice(limit):
        return dict(diagnose([row | {"max_tokens": limit}], config))["unfilled"]

    assert "--max-tokens" in advice(256)
    assert "--max-tokens" not in advice(20)
