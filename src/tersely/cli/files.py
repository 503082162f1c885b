"""The commands that go through a file row by row, and print a JSON line for each."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from tersely.api.conformance import conformance_of_file
from tersely.api.grade import grade_file
from tersely.cli import output, traces
from tersely.cli.flags import Json
from tersely.config.layers import parse_assignments
from tersely.types import ExtractMode


def grade(
    file: Annotated[Path, Argument(help="A JSONL file whose rows have a gold and a response.")],
    extract: Annotated[ExtractMode, Option(help="How to find a response's answer.")] = "committed",
    opens_thinking: Annotated[bool, Option("--opens-thinking", help="The prompts ended in <think>.")] = False,
    as_json: Json = False,
) -> None:
    """Grade responses against their golds, and print a JSON line for each row."""
    grades = grade_file(file, extract, opens_thinking)
    output.print_rows(
        [{"correct": g.correct, "status": g.status, "answer": g.answer} for g in grades], as_json
    )


def conformance(
    file: Annotated[Path, Argument(help="A JSONL file whose rows have a student and a teacher.")],
    guarded: Annotated[bool, Option("--guarded", help="Use the score that padding cannot raise.")] = False,
    explain: Annotated[bool, Option("--explain", help="Show each tree and alignment, not JSON.")] = False,
    settings: Annotated[list[str] | None, Option("--set", metavar="KEY=VALUE", help="A setting.")] = None,
    as_json: Json = False,
) -> None:
    """Score how students' reasoning conforms to teachers', and print a JSON line for each row."""
    results = conformance_of_file(file, guarded=guarded, settings=parse_assignments(settings or ()))
    if explain and not as_json:
        traces.explain(results)
    else:
        output.print_rows([traces.as_row(result) for result in results], as_json)
