"""Files that are easy to read wrongly. Each is read rightly, or refused with its cause."""

import gzip
import json

import openpyxl
import pytest
from support import ROOT, write_jsonl

import tersely
from tersely import InputError
from tersely.data.columns import Columns
from tersely.data.formats.tables import read_sheets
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


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl"])
@pytest.mark.parametrize("rows", [2, 200])
def test_one_damaged_byte_is_named_by_its_line(tmp_path, name, rows):
    header, row = (
        ("question,answer\n", "3 × 4?,12\n")
        if name == "a.csv"
        else ("\n", '{"question": "3 × 4?", "answer": 12}\n')
    )
    (tmp_path / name).write_bytes((header + row * rows).encode() + row.encode().replace(b"\x97", b""))
    with pytest.raises(InputError, match=f"line {rows + 2} is not valid utf-8"):
        read(tmp_path / name)


@pytest.mark.parametrize("name", ["files/bare_rows.csv", "files/bracket_golds.jsonl"])
def test_ascii_is_reported_as_utf_8(name):
    assert [*read(CASES / name).encodings.values()] == ["utf-8"]


@pytest.mark.parametrize(
    "question", ["Given:\neq 1: x = 2", "A\tan x", "La\nnabla\nabla", "One\n\fTwo\notin"]
)
def test_valid_json_is_not_rewritten(tmp_path, question):
    by_hand = '{"question": "\\frac{1}{2} \\neq x", "answer": 1}\n'
    (tmp_path / "a.jsonl").write_text(by_hand + json.dumps({"question": question, "answer": 1}))
    assert [problem.question for problem in read(tmp_path / "a.jsonl").problems] == [
        r"\frac{1}{2} \neq x",
        question,
    ]


def test_a_gold_of_0_among_choices_from_1_is_ambiguous(tmp_path):
    rows = [{"question": f"Which {gold}?", "choices": [*"wxyz"], "answer": gold} for gold in (1, 4, 2, 0)]
    path = write_jsonl(tmp_path / "a.jsonl", rows)
    with pytest.raises(InputError, match=r"one gold is 0 and another .*columns\.first_choice"):
        read(path)
    assert golds(path, first_choice=1) == ["A", "D", "B"]


@pytest.mark.parametrize(
    ("content", "kept"),
    [
        ('question,answer\nq,"2,5"\nq,1.125\nq,4\n', ["4"]),
        ('question,answer\nq,"1.234,5"\nq,1.125\nq,4\n', ["4"]),
        ('question,answer\nq,"1,2"\nq,1.125\nq,0.5\n', ["1,2", "1.125", "0.5"]),
        ("question,answer\nq,1.125E+00\n", ["1.125E+00"]),
        ("question;answer\nq;1,250\nq;1.125\nq;4\n", ["4"]),
        ("question;answer\nq;2,5 kg\nq;1.125\nq;4\n", ["4"]),
        ("question;answer\nq;0,05\nq;1.125 €\n", ["0.05", "1125 €"]),
    ],
)
def test_a_point_is_no_decimal_beside_decimal_commas(tmp_path, content, kept):
    (tmp_path / "a.csv").write_text(content, encoding="utf-8")
    assert golds(tmp_path / "a.csv") == kept


def test_grade_uses_no_gold_that_a_spreadsheet_has_damaged(cli, tmp_path):
    (tmp_path / "a.csv").write_text(
        "gold,response\n2-Jan,#### 1/2\n1.23457E+11,#### 123456789012\n4,#### 4\n"
    )
    statuses = [json.loads(line)["status"] for line in cli("grade", tmp_path / "a.csv")[1].splitlines()]
    assert statuses == ["error", "error", "correct"]


def test_a_file_that_unpacks_past_the_limit_is_refused(tmp_path):
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(b"\n" * 10_000_000) * 11)
    with pytest.raises(InputError, match="more than 100 times its size"):
        read(tmp_path / "a.jsonl.gz")


def test_an_empty_formatted_last_column_is_not_read(tmp_path):
    book = openpyxl.Workbook()
    for number, row in enumerate([["question", "answer"], *(["q", gold] for gold in range(20))], 1):
        book.active.append(row)
        book.active.cell(number, 16384).number_format = "0.00"
    book.save(tmp_path / "a.xlsx")
    assert {len(row) for row in read_sheets((tmp_path / "a.xlsx").read_bytes())["Sheet"]} == {2}
    assert golds(tmp_path / "a.xlsx") == [*map(str, range(20))]


def test_a_prompt_past_the_limit_costs_only_its_row(tmp_path):
    long = [{"role": "system", "content": "a " * 300_000}, {"role": "user", "content": "b " * 300_000}]
    reading = read(
        write_jsonl(tmp_path / "a.jsonl", [{"prompt": long, "answer": 1}, {"prompt": "q", "answer": 2}])
    )
    assert [row.reason for row in reading.rejected] == [
        "its prompt is longer than 1,000,000 characters; shorten it"
    ]
