"""The commands that go through a file row by row, and print a JSON line for each."""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import tersely
from tersely.api.conformance import conformance_of_file
from tersely.api.grade import grade_file
from tersely.cli import output
from tersely.cli import results as traces
from tersely.cli.documentation import argument_help
from tersely.cli.flags import Json
from tersely.config.layers import given, parse_assignments
from tersely.core.values import ExtractMode

_Settings = Annotated[list[str] | None, Option("--set", metavar="KEY=VALUE", help="A setting.")]


def grade(
    file: Annotated[
        Path,
        Argument(
            help="A JSONL file whose rows have a response, and a gold or whatever else the verifier reads."
        ),
    ],
    extract: Annotated[ExtractMode, Option(help="How to find the answer in maths.")] = "committed",
    opens_thinking: Annotated[bool, Option("--opens-thinking", help="The prompts ended in <think>.")] = False,
    verifier: Annotated[
        str | None, Option(metavar="NAME|FILE.py:FUNCTION", help=argument_help(tersely.train)["verifier"])
    ] = None,
    settings: _Settings = None,
    as_json: Json = False,
) -> None:
    """Grade responses, and print a JSON line for each row."""
    with redirect_stdout(sys.stderr):  # a user's verifier may print
        grades = grade_file(file, extract, opens_thinking, verifier, parse_assignments(settings or ()))
    rows = [
        {"correct": g.correct, "status": g.status, "answer": g.answer} | given(reason=g.reason or None)
        for g in grades
    ]
    output.print_rows(rows, as_json)


def conformance(
    file: Annotated[Path, Argument(help="A JSONL file whose rows have a student and a teacher.")],
    guarded: Annotated[bool, Option("--guarded", help="Use the score that padding cannot raise.")] = False,
    explain: Annotated[bool, Option("--explain", help="Show each tree and alignment, not JSON.")] = False,
    settings: _Settings = None,
    as_json: Json = False,
) -> None:
    """Score how students' reasoning conforms to teachers', and print a JSON line for each row."""
    results = conformance_of_file(file, guarded=guarded, settings=parse_assignments(settings or ()))
    if explain and not as_json:
        traces.explain(results)
    else:
        output.print_rows([traces.as_row(result) for result in results], as_json)
