import json
from dataclasses import replace
from itertools import combinations
from statistics import fmean

import pytest
from support import build_model, make_group, read_jsonl

import tersely
from tersely import InputError
from tersely.evaluation.evaluator import read_evaluation
from tersely.evaluation.statistics import majority_credit, pass_at_k, summarise
from tersely.types import Grade


@pytest.mark.parametrize("correct", range(7))
@pytest.mark.parametrize("k", [1, 2, 6])
def test_pass_at_k_is_the_mean_over_all_subsets(correct, k):
    outcomes = [index < correct for index in range(6)]
    assert pass_at_k(6, correct, k) == pytest.approx(fmean(map(any, combinations(outcomes, k))))


@pytest.mark.parametrize(
    ("answers", "credit"),
    [
        (["2", "2", "3"], 1),
        (["2", "3"], 0.5),
        (["2", "2", "0.5", "1/2", "\\frac12"], 0),
        (["2", None, None], 1),
        ([None, None], 0),
    ],
)
def test_the_majority_votes_by_meaning(answers, credit):
    rollout = make_group([1]).rollouts[0]
    grades = [Grade({"2": "correct", None: "cut_off"}.get(answer, "wrong"), answer) for answer in answers]
    assert majority_credit([replace(rollout, grade=grade) for grade in grades]) == credit


def test_cut_off_responses_are_wrong_and_their_tokens_count():
    result = summarise([make_group([1, "cut_off"], [10, 90]), make_group([0, "timeout"], [10, 10])])
    assert (result.pass_at_1, result.mean_tokens, result.truncated) == (0.25, 30, 0.25)
    assert (result.pass_at_k, result.grader_failures) == ({1: 0.25, 2: 0.5}, 1)


def test_an_evaluation_has_exactly_k_samples_and_is_repeatable(tiny, sums, tmp_path):
    def run(out, seed):
        options = {"samples": 5, "max_tokens": 6, "limit": 7, "extract": "last-number", "seed": seed}
        result = tersely.evaluate(tiny(), sums, tmp_path / out, **options)
        return result, read_jsonl(tmp_path / out / "samples.jsonl")

    result, rows = run("a", seed=1)
    assert [row["id"] for row in rows] == [str(line) for line in range(1, 8) for _ in range(5)]
    assert result.pass_at_1 == fmean(row["correct"] for row in rows)
    assert result.mean_tokens == fmean(row["tokens"] for row in rows)
    assert 0 < result.truncated == fmean(row["status"] == "cut_off" for row in rows)
    assert read_evaluation(tmp_path / "a") == result
    assert json.loads((tmp_path / "a/summary.json").read_text())["config"]["eval"]["temperature"] == 0.6
    assert run("b", seed=1)[1] == rows != run("c", seed=2)[1]
    with pytest.raises(InputError, match="not empty"):
        run("a", seed=1)


def test_the_limit_shrinks_to_the_models_context(sums, tmp_path, caplog):
    model = build_model(tmp_path / "model", "gpt2", n_positions=64)
    result = tersely.evaluate(model, sums, tmp_path / "eval", samples=1)
    assert (result.problems, result.max_tokens) == (10, 45)
    assert "only 45 tokens" in caplog.text
