import json
import subprocess
import sys

import pytest
from support import read_jsonl, store_evaluation, write_jsonl

import tersely
from tersely import InputError


@pytest.fixture
def stored(tmp_path):
    """`right` of the problems are solved, with lengths spread around `tokens`."""

    def make(name, right=300, tokens=100, problems=400, **options):
        correct = [[number < right] for number in range(problems)]
        spread = [[tokens + (number * len(name)) % 11 - 5] for number in range(problems)]
        return store_evaluation(tmp_path / name, correct, spread, **options)

    return make


@pytest.mark.parametrize(
    ("right", "tokens", "verdict", "words"),
    [
        (320, 20, "pass", "Accuracy holds"),
        (260, 20, "fail", "Accuracy falls short"),
        (320, 50, "fail", "token cut falls short"),
        (298, 50, "fail", "Accuracy is in doubt"),
        (298, 20, "inconclusive", "would settle it as a pass"),
        (294, 20, "inconclusive", "would settle it as a fail"),
        (296, 20, "inconclusive", "no number of problems"),
    ],
)
def test_verdicts_and_exit_status(cli, stored, right, tokens, verdict, words):
    folders = stored("before"), stored("after", right, tokens)
    status, out, _ = cli("compare", *folders, "--json")
    result = json.loads(out)
    assert (result["verdict"], status) == (verdict, 0 if verdict == "pass" else 3)
    assert words in result["reason"]
    assert (result["accuracy_before"], result["accuracy_after"]) == (0.75, right / 400)
    assert result["token_cut"] == pytest.approx(1 - result["tokens_after"] / result["tokens_before"])
    assert result["token_cut_ci"][0] < result["token_cut"] < result["token_cut_ci"][1]
    assert (
        (result["problems_needed"] or 0) > 400
        if "would settle it as" in words
        else not result["problems_needed"]
    )
    assert f"problems: {verdict}" in cli("compare", *folders)[1]


@pytest.mark.parametrize("problems", [1, 2, 10])
def test_a_few_problems_that_all_agree_prove_nothing(tmp_path, problems):
    before, after = (
        store_evaluation(tmp_path / str(n), [[1] * 64] * problems, [[n] * 64] * problems) for n in (100, 5)
    )
    assert tersely.compare(before, after).verdict == "inconclusive"


def test_problems_are_paired_in_any_order_and_repeats_count_once(stored):
    before, after = stored("before"), stored("after", 320, 20)
    expected = tersely.compare(before, after)
    write_jsonl(after / "samples.jsonl", read_jsonl(after / "samples.jsonl")[::-1])
    assert tersely.compare(before, after) == expected
    for folder in (before, after):
        rows = read_jsonl(folder / "samples.jsonl")
        write_jsonl(
            folder / "samples.jsonl", [row | {"problem": f"Problem {int(row['id']) % 8}"} for row in rows]
        )
    assert tersely.compare(before, after).problems == 8


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"first": 1}, "problems differ"),
        ({"problems": 399}, "problems differ"),
        ({"extract": "last-number"}, "graders differ"),
    ],
)
def test_unlike_evaluations_are_refused(cli, stored, other, message):
    status, out, err = cli("compare", stored("before"), stored("after", **other))
    assert (status, out, len(err.splitlines())) == (2, "", 1)
    assert message in err


def test_another_temperature_is_pointed_out(stored):
    result = tersely.compare(stored("before", temperature=0.6), stored("after", temperature=0))
    (doubt,) = result.doubts
    assert "differ in temperature" in doubt


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("samples.jsonl", lambda text: text[: text.rindex("{")]),
        ("samples.jsonl", lambda text: text[:-20]),
        ("samples.jsonl", lambda text: text + text),
        ("samples.jsonl", lambda text: text.replace('"correct": true', '"correct": "no"')),
        ("summary.json", lambda text: text.replace('"samples"', '"other"')),
        ("summary.json", lambda text: "[]"),
    ],
)
def test_damaged_files_give_no_verdict(stored, name, damage):
    before, after = stored("before"), stored("after")
    (after / name).write_text(damage((after / name).read_text()))
    with pytest.raises(InputError, match="is damaged"):
        tersely.compare(before, after)


@pytest.mark.parametrize(
    "goal", [{"cut": 0.7}, {"cut": 100}, {"cut": -5}, {"max_loss": 101}, {"cut": float("nan")}]
)
def test_a_goal_in_the_wrong_units_is_refused(goal):
    with pytest.raises(InputError, match=r"cut|max-loss"):
        tersely.compare("before", "after", **goal)


def test_comparing_does_not_import_torch(stored):
    command = [
        sys.executable,
        "-X",
        "importtime",
        "-m",
        "tersely",
        "compare",
        stored("b"),
        stored("after", 320, 20),
    ]
    assert " torch" not in subprocess.run(command, capture_output=True, text=True, check=True).stderr
