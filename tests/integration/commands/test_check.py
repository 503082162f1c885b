import datetime
import json
import subprocess
import sys

import pytest
from openpyxl import Workbook
from support import make_group, write_jsonl

import tersely
from tersely import InputError
from tersely.data.formats.row import number_records
from tersely.data.sources import lookup
from tersely.evaluation.readiness import measure_readiness

ROWS = [
    {"Problem": "1+1?", "answer": 2},
    {"Problem": "2+2?", "answer": ""},
    {"Problem": "1 + 1", "answer": "2.0"},
    {"Problem": "1+1?", "answer": 3},
    {"Problem": "3" * 40, "answer": 9},
]


def command(*arguments):
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "tersely", *arguments], capture_output=True, text=True
    )
    assert (done.returncode, " torch" in done.stderr) == (0, False)
    return done.stdout


def test_check_reports_the_reading_the_faults_and_the_repeats_without_torch(tmp_path):
    data, held_out = write_jsonl(tmp_path / "d.jsonl", ROWS), write_jsonl(tmp_path / "e.jsonl", ROWS[4:])
    found = json.loads(command("check", "--data", data, "--eval-data", held_out, "--json"))
    assert (found["problems"], found["preview"][0]) == (4, {"question": "1+1?", "answer": "2"})
    assert found["columns"] == {"d.jsonl": {"question": ["Problem"], "answer": "answer"}}
    assert [(row["line"], row["reason"]) for row in found["rejected"]] == [(2, "its gold is missing")]
    assert [(row["id"], row["conflict"]) for row in found["duplicates"]] == [("3", False), ("4", True)]
    assert [(row["id"], row["same_as"]) for row in found["overlap"]] == [("5", "1")]
    assert "d.jsonl, line 2: its gold is missing" in command("check", "--data", data)


def test_train_runs_the_same_checks(train, tmp_path, caplog):
    data = write_jsonl(tmp_path / "d.jsonl", ROWS)
    train(data=data, eval_data=data, steps=1, settings={"eval.max_tokens": 4})
    assert all(warning in caplog.text for warning in tersely.check(data).warnings)
    assert "also in the evaluation data (4)" in " ".join(tersely.check(data, eval_data=data).warnings)
    assert "can give no pass" in caplog.text


def test_with_a_model_it_shows_the_prompt_and_samples_past_the_limit(tiny, tmp_path):
    data = write_jsonl(tmp_path / "d.jsonl", ROWS)
    options = {
        "recipe": "dler",
        "max_tokens": 1,
        "extract": "last-number",
        "samples": 64,
        "settings": {"max_prompt_tokens": 20},
    }
    result = tersely.check(data, tiny(), **options)
    model = result.model
    assert (model.prompt, model.stop_tokens, model.overlong) == ("<s>u:1+1?<end>a:", ["<end>", "</s>"], ["5"])
    assert (model.responses.sampled_to, model.responses.correct_that_fit) == (2038, 0)
    assert "too few to learn from" in result.warnings[-1]


def test_readiness_counts_the_correct_responses_that_fit():
    found = measure_readiness([make_group([1, 1, 0, 0], [5, 6, 2, 9]), make_group([0] * 4)], 5)
    assert (found.accuracy, found.correct_that_fit, found.rewarded, found.never_solved) == (
        0.25,
        0.5,
        0.125,
        0.5,
    )
    assert not list(found.warnings())


@pytest.mark.parametrize(
    ("gold", "answer"),
    [
        ("9 (apples)", "9"),
        (27.0, "27"),
        ("025", "25"),
        ("4.5e33", "4.5\\times10^{33}"),
        (["$2$"], "2"),
        ('["$2$"]', "2"),
    ],
)
def test_grade_reads_golds_as_public_sets_write_them(tmp_path, gold, answer):
    rows = [{"gold": gold, "response": f"\\boxed{{{given}}}"} for given in (answer, "7")]
    output = command(
        "grade", write_jsonl(tmp_path / "g.jsonl", [*rows, {"gold": "", "response": "\\boxed{}"}])
    )
    assert [row["status"] for row in map(json.loads, output.splitlines())] == ["correct", "wrong", "error"]


def workbook(path, *sheets):
    book = Workbook()
    for index, rows in enumerate(sheets):
        sheet = book.create_sheet(f"s{index}")
        for row in rows:
            sheet.append(row)
    book.save(path)
    return book


def test_a_workbook_is_read_as_it_shows(tmp_path):
    table = [
        ["Problems"],
        [],
        ["", "Question", "Answer"],
        ["", "a", 0],
        [],
        ["", "b", 0.1 + 0.2],
        ["", "c", 0.25],
    ]
    table += [["", "d", datetime.date(2026, 1, 2)], ["", "e", datetime.time(4, 30)]]
    book = workbook(path := tmp_path / "d.xlsx", [["Notes"]], table)
    book["s1"]["C7"].number_format = "0%"
    book.save(path)
    result = tersely.check(path)
    assert [row["answer"] for row in result.preview] == ["0", "0.3", "25%", "04:30"]
    assert [(row.line, "format the column as text" in row.reason) for row in result.rejected] == [(8, True)]
    workbook(path, table, table)
    with pytest.raises(InputError, match="'s0' and 's1'"):
        tersely.check(path)
    path.write_text("not a workbook")
    with pytest.raises(InputError, match=r"not an \.xlsx"):
        tersely.check(path)


@pytest.mark.parametrize(
    ("name", "hub", "row"),
    [
        (
            "DeepScaleR",
            "agentica-org/DeepScaleR-Preview-Dataset",
            {"problem": "q", "answer": "2", "solution": ""},
        ),
        (
            "deepmath-103k",
            "zwhe99/DeepMath-103K",
            {"question": "q", "final_answer": "2", "r1_solution_1": "s"},
        ),
        (
            "OpenR1-Math",
            "open-r1/OpenR1-Math-220k",
            {"problem": "q", "answer": "2", "messages": [{"role": "user"}]},
        ),
        ("math500", "HuggingFaceH4/MATH-500", {"problem": "q", "answer": "2", "solution": "\\boxed{2}"}),
        ("OlympiadBench", "math-ai/olympiadbench", {"question": "q", "final_answer": ["2"], "context": None}),
    ],
)
def test_short_names_lead_to_the_hub(monkeypatch, name, hub, row):
    monkeypatch.setattr(
        lookup, "_hub_dataset", lambda found, *_: list(number_records([row] * (found == hub)))
    )
    assert tersely.check(name).preview == [{"question": "q", "answer": "2"}]


def test_every_short_name_is_well_formed_and_a_slip_is_corrected():
    assert all(lookup._HUB_NAME.fullmatch(full) for full in lookup.SHORT_NAMES.values())
    with pytest.raises(InputError, match="Did you mean 'gsm8k'"):
        tersely.check("gms8k")
