"""From a source to checked problems."""

import hashlib
import json
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tersely.errors import InputError
from tersely.problems import cells, choices
from tersely.problems.cells import UnusableRowError
from tersely.problems.columns import Columns, Layout, cell, find_layout
from tersely.problems.rows import Row
from tersely.problems.sources import Purpose, read_source
from tersely.types import Message, Problem

log = logging.getLogger(__name__)

_LISTED_REJECTIONS = 10


@dataclass(frozen=True)
class Rejection:
    file: str
    line: int
    reason: str

    def __str__(self) -> str:
        return f"{self.file}, line {self.line}: {self.reason}"


def load_problems(source: str, columns: Columns, *, purpose: Purpose, graded: bool = True) -> list[Problem]:
    """The usable rows. The others are listed in a warning; a problem's id is its line.

    Rows that will not be `graded` need no gold, and get an empty one if they lack it.
    """
    files = read_source(source, purpose, columns.recognises)
    read = [
        entry
        for file, rows in files.items()
        for entry in _read_file(file, rows, columns, graded, id_prefix=f"{file}:" if len(files) > 1 else "")
    ]
    problems = [entry for entry in read if isinstance(entry, Problem)]
    rejected = [entry for entry in read if isinstance(entry, Rejection)]
    if not problems:
        cause = f"({rejected[0]}). Fix the rows, or name the columns" if rejected else "at all. Add rows"
        raise InputError(f"'{source}' has no usable problem {cause} with a question and an answer.")
    if rejected:
        listed = "".join(f"\n  {rejection}" for rejection in rejected[:_LISTED_REJECTIONS])
        more = len(rejected) - _LISTED_REJECTIONS
        log.warning(
            f"Left out {len(rejected)} of {len(read)} rows:{listed}" + (f"\n  and {more} more" * (more > 0))
        )
    return problems


def fingerprint(problems: Sequence[Problem], *, solutions: bool = False) -> str:
    """The same for the same prompts and golds in the same order, whatever file they came from."""
    digest = hashlib.sha256()
    for problem in problems:
        digest.update(
            json.dumps([problem.messages, problem.solution if solutions else problem.gold]).encode()
        )
    return digest.hexdigest()


def _read_file(
    file: str, rows: Sequence[Row], columns: Columns, graded: bool, id_prefix: str
) -> Iterator[Problem | Rejection]:
    yield from (Rejection(file, row.line, row.fault) for row in rows if row.fault)
    if not (rows := [row for row in rows if not row.fault]):
        return
    layout = find_layout([row.values for row in rows], columns, file)
    first_index = choices.first_index([row.values for row in rows], layout)
    blank = dict.fromkeys(name for row in rows for name in row.values)
    for row in rows:
        try:
            values = row.values if len(row.values) == len(blank) else blank | row.values
            yield _problem(f"{id_prefix}{row.line}", values, layout, first_index, graded)
        except UnusableRowError as error:
            yield Rejection(file, row.line, str(error))


def _problem(
    identifier: str, row: dict[str, object], layout: Layout, first_index: int | None, graded: bool
) -> Problem:
    pieces = [cells.unpack(cell(row, column)) for column in layout.question]
    messages = cells.read_messages(pieces)
    solution = cell(row, layout.solution)
    if isinstance(solution, list):
        solution = solution[0] if solution else None
    reply = messages.pop()["content"] if messages[-1]["role"] == "assistant" else None
    answer = cells.unpack(cell(row, layout.answer)) if layout.answer else reply

    if layout.picture and str(cell(row, layout.picture) or "none").lower() != "none":
        raise UnusableRowError("it needs a picture")

    texts: list[str] = []
    worked, tolerance = None, 0.0
    if listed := choices.read_choices(row, layout, first_index):
        texts, gold = listed
        messages[-1] = Message(role="user", content=choices.with_choices(messages[-1]["content"], texts))
    else:
        try:
            gold, worked = cells.read_gold(answer)
        except UnusableRowError:
            if graded:
                raise
            gold, worked = "", answer
        gold, request, tolerance = cells.answer_form(cell(row, layout.answer_type), gold)
        if request:
            messages[-1] = Message(role="user", content=f"{messages[-1]['content']}\n\n{request}")
    whole = cells.read_solution((solution, reply, worked), cell(row, layout.thinking), gold)
    trace = cells.read_trace(cells.unpack(cell(row, layout.teacher_trace)))
    conversational = isinstance(pieces[-1], list)
    return Problem(
        identifier, tuple(messages), gold, whole, row, conversational, tuple(texts), tolerance, trace
    )
