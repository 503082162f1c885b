"""From a source to checked problems."""

import gc
import hashlib
import json
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from tersely.data import cells, choices
from tersely.data.cells import UnusableRowError
from tersely.data.columns import Columns, Layout, cell, find_layout
from tersely.data.formats.rows import Row
from tersely.data.sources import Purpose, read_source
from tersely.errors import InputError
from tersely.types import Message, Problem

log = logging.getLogger(__name__)

_LISTED_REJECTIONS = 10


@dataclass(frozen=True)
class Rejection:
    """A row that was left out, and why."""

    file: str
    line: int
    reason: str

    def __str__(self) -> str:
        return f"{self.file}, line {self.line}: {self.reason}"


@dataclass(frozen=True)
class Reading:
    """What a source gave. A problem's id is its line, and `layouts` has each file's columns."""

    problems: list[Problem]
    rejected: list[Rejection]
    layouts: dict[str, Layout]


def read_problems(source: str, columns: Columns, *, purpose: Purpose, graded: bool = True) -> Reading:
    """Read every row of a source.

    Rows that will not be `graded` need no gold, and get an empty one if they lack it.
    """
    reading = Reading([], [], {})
    with _no_collection():
        files = read_source(source, purpose, columns.recognises)
        for file, rows in files.items():
            _read_file(reading, file, rows, columns, graded, id_prefix=f"{file}:" if len(files) > 1 else "")
    if not reading.problems:
        rejected = reading.rejected
        cause = f"({rejected[0]}). Fix the rows, or name the columns" if rejected else "at all. Add rows"
        raise InputError(f"'{source}' has no usable problem {cause} with a question and an answer.")
    return reading


def load_problems(source: str, columns: Columns, *, purpose: Purpose, graded: bool = True) -> list[Problem]:
    """Return the usable rows as problems, and list the others in a warning."""
    reading = read_problems(source, columns, purpose=purpose, graded=graded)
    if rejected := reading.rejected:
        listed = "".join(f"\n  {rejection}" for rejection in rejected[:_LISTED_REJECTIONS])
        if (more := len(rejected) - _LISTED_REJECTIONS) > 0:
            listed += f"\n  and {more} more, which `tersely check` lists"
        log.warning(f"Left out {len(rejected)} of {len(rejected) + len(reading.problems)} rows:{listed}")
    return reading.problems


def problems_of(records: Sequence[dict[str, Any]], columns: Columns, source: str) -> list[Problem]:
    """Read rows that another program holds. None may be left out, so an unusable one is an error."""
    reading = Reading([], [], {})
    _read_file(
        reading, source, [Row(i, row) for i, row in enumerate(records, 1)], columns, True, id_prefix=""
    )
    if reading.rejected:
        first = reading.rejected[0]
        raise InputError(
            f"In {source}, the row {records[first.line - 1]!r:.120} is unusable: {first.reason}. "
            "`tersely check` lists every such row."
        )
    return reading.problems


def fingerprint(problems: Sequence[Problem], *, solutions: bool = False) -> str:
    """Hash the prompts and golds in their order, so that the file they came from makes no difference."""
    digest = hashlib.sha256()
    for problem in problems:
        digest.update(
            json.dumps([problem.messages, problem.solution if solutions else problem.gold]).encode()
        )
    return digest.hexdigest()


@contextmanager
def _no_collection() -> Iterator[None]:
    """Pause the garbage collector, which would walk millions of new objects again and again."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def _read_file(
    reading: Reading, file: str, rows: Sequence[Row], columns: Columns, graded: bool, id_prefix: str
) -> None:
    whole = [row.values for row in rows if not row.fault]
    if not whole:
        reading.rejected.extend(Rejection(file, row.line, row.fault or "") for row in rows)
        return
    layout = reading.layouts[file] = find_layout(whole, columns, file)
    first_index = choices.first_index(whole, layout)
    blank = dict.fromkeys(name for values in whole for name in values)
    for row in rows:
        try:
            if row.fault:
                raise UnusableRowError(row.fault)
            values = row.values if len(row.values) == len(blank) else blank | row.values
            reading.problems.append(_problem(f"{id_prefix}{row.line}", values, layout, first_index, graded))
        except UnusableRowError as error:
            reading.rejected.append(Rejection(file, row.line, str(error)))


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
