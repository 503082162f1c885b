"""Files that are easy to read wrongly. Each is read rightly, or refused with its cause."""

import json

import openpyxl
import pytest
from support import ROOT, write_jsonl

import tersely
from tersely import InputError
from tersely.data.columns import Columns
from tersely.data.loading import read_problems

CASES = ROOT / "tests/cases"
EXPECTED = json.loads((CASES / "files/expected.json").read_text())


def read(path, **columns):
    return read_problems(str(path), Columns(**columns), purpose="train")


def golds(path, **columns):
    return [problem.gold for problem in read(path, **columns).problems]


@pytest.mark.parametrize("name", [name for name in EXPECTED if "answers" in EXPECTED[name]])
def test_the_shapes_of_public_files(name):
    problems = read(CASES / "files" / name).problems
    assert [problem.gold for problem in problems] == EXPECTED[name]["answers"]
    assert all(text in problems[0].question for text in EXPECTED[name]["question_contains"])


@pytest.mark.parametrize(
    ("name", "question", "answers"),
    [
        ("cp1250.csv", "Ile jabłek ma Łukasz?", ["4"]),
        ("cp1251.csv", "Сколько будет два плюс два?", ["4"]),
        ("macroman.csv", "What is 6 ÷ 2 at 30°?", ["3"]),
        ("latex_by_hand.jsonl", r"What is \frac{1}{2} \times 4?", ["2", r"\frac{1}{2}", "2"]),
        ("mixed_semicolon.csv", "List the roots of x^2-3x+2", ["1,2", "0.125", "1.125"]),
        ("stray_quote.tsv", '"Twice" 4 is what?', ["8", "4", "6", "3", "12"]),
    ],
)
def test_a_file_with_one_meaning_is_read(name, question, answers):
    problems = read(CASES / "misreads" / name).problems
    assert (problems[0].question, [problem.gold for problem in problems]) == (question, answers)


@pytest.mark.parametrize(
    ("name", "setting", "value", "answers"),
    [
        ("decimal_comma.tsv", "decimal_comma", True, ["2.5", "1234.5", "1.25"]),
        ("decimal_comma.tsv", "decimal_comma", False, ["2,5", "1234,5", "1,25"]),
        ("excel_big.csv", "literal_golds", True, ["1.23457E+11"]),
        ("excel_dates.csv", "literal_golds", True, ["2-Jan", "3/4/2025", "04-Mar"]),
        ("label_trap.jsonl", "answer", "solution", ["2"]),
        ("mc_one_based.jsonl", "first_choice", 1, ["A", "B", "C"]),
        ("mc_one_based.jsonl", "first_choice", 0, ["B", "C", "D"]),
    ],
)
def test_an_ambiguous_file_names_the_setting_that_decides(name, setting, value, answers):
    with pytest.raises(InputError, match=f"columns.{setting}"):
        read(CASES / "misreads" / name)
    assert golds(CASES / "misreads" / name, **{setting: value}) == answers


def test_a_pointer_is_no_data():
    with pytest.raises(InputError, match="git lfs pull"):
        read(CASES / "files/not_downloaded.jsonl")


@pytest.mark.parametrize(
    ("name", "content", "kept", "reason"),
    [
        ("a.csv", "question,answer,notes\nq,2,500\nq,2,easy\n", ["2"], "may be 2,500"),
        ("a.csv", "question,answer,year\nq,2,500\nq,2,1999\n", ["2", "2"], None),
        ("a.csv", "question;answer\nq;1,2\nq;1.125\nq;4\n", ["4"], "decimal_comma"),
        ("a.csv", 'question,answer\n"a, b" ,"1,2"\n', ["1,2"], None),
        ("a.tsv", "question\tanswer\nq\t2,5\nq\t0,05\n", ["2.5", "0.05"], None),
        ("a.tsv", 'question\tanswer\n"Half\t4\nq\t6\nA 12"\t3\nq\t7\n', ["7"], "closes only in a later row"),
        ("a.jsonl", '{"question": "q", "answer": "3/4/2025"}', ["3/4/2025"], None),
        ("a.jsonl", r'{"question": "q", "answer": "\sqrt{2}\\pi"}', [r"\sqrt{2}\pi"], None),
    ],
)
def test_only_the_doubtful_rows_are_left_out(tmp_path, name, content, kept, reason):
    (tmp_path / name).write_text(content)
    reading = read(tmp_path / name)
    assert [problem.gold for problem in reading.problems] == kept
    assert reason in reading.rejected[0].reason if reason else not reading.rejected


def test_real_line_breaks_and_tabs_are_no_latex(tmp_path):
    question = "Read:\neq = 1\nu\tan apple\rright.\nnot \\frac \\\\times"
    path = write_jsonl(tmp_path / "a.jsonl", [{"question": question, "answer": 1}])
    assert read(path).problems[0].question == question


def test_a_workbooks_text_and_long_numbers_are_doubted(tmp_path):
    book = openpyxl.Workbook()
    for row in (["question", "answer"], ["q", "2,5"], ["q", 1.23456789012345e18], ["q", 2.5]):
        book.active.append(row)
    book.save(tmp_path / "a.xlsx")
    assert golds(tmp_path / "a.xlsx") == ["2.5"]
    assert golds(tmp_path / "a.xlsx", decimal_comma=True) == ["2.5", "2.5"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"])
@pytest.mark.parametrize(
    "question", ["What is 3 × 4?", "It costs £5.", "Tom’s café – 2 €?", "What is ½ of 8?"]
)
def test_the_usual_encodings_keep_their_text(tmp_path, encoding, question):
    (tmp_path / "a.csv").write_text(f"question,answer\n{question},4\n", encoding=encoding)
    assert read(tmp_path / "a.csv").problems[0].question == question


def test_check_names_the_encoding_and_a_setting_overrides_it():
    path = CASES / "misreads/cp1251.csv"
    assert tersely.check(path).encodings == {"cp1251.csv": "cp1251"}
    assert tersely.check(path, settings={"encoding": "latin-1"}).preview[0]["question"].startswith("Ñê")
    for encoding, message in (("utf-8", "line 2 is not valid utf-8"), ("klingon", "no such encoding")):
        with pytest.raises(InputError, match=message):
            tersely.check(path, settings={"encoding": encoding})


@pytest.mark.parametrize(
    ("opening", "middle", "closing", "times", "reason"),
    [
        ("", '"{}"', "", 10_000_001, "longer than 10,000,000"),
        ("", '"{}"', "", 10_001, "longer than 10,000 "),
        ("[", "1", "]", 600, "nested"),
        ("[", "1", "]", 100_000, "nested"),
    ],
)
def test_a_field_past_the_limits_costs_only_its_row(tmp_path, opening, middle, closing, times, reason):
    answer = opening * times + middle.format("7" * times) + closing * times
    (tmp_path / "a.jsonl").write_text(
        f'{{"question": "q", "answer": {answer}}}\n{{"question": "q", "answer": 1}}'
    )
    reading = read(tmp_path / "a.jsonl")
    assert len(reading.problems) == 1
    assert reason in reading.rejected[0].reason
