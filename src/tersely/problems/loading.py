"""From a source to checked problems."""

import hashlib
import json
import logging
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

from tersely.errors import InputError
from tersely.problems import cells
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
    first_index = _first_choice_index(rows, layout)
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

    worked = None
    if choices := cells.unpack(cell(row, layout.choices)):
        labels, texts = cells.read_choices(choices)
        gold = cells.choice_letter(answer, labels, texts, first_index)
        messages[-1] = Message(role="user", content=cells.with_choices(messages[-1]["content"], texts))
    else:
        try:
            gold, worked = cells.read_gold(answer)
        except UnusableRowError:
            if graded:
                raise
            gold, worked = "", answer
    whole = cells.read_solution((solution, reply, worked), cell(row, layout.thinking), gold)
    conversational = isinstance(pieces[-1], list)
    return Problem(identifier, tuple(messages), gold, whole, row, conversational)


def _first_choice_index(rows: Sequence[Row], layout: Layout) -> int | None:
    """Numeric golds are positions from 0, unless the whole file shows that they count from 1 or are texts."""
    numbered = []
    for row in rows if layout.choices else ():
        gold = str(cell(row.values, layout.answer)).strip().removesuffix(".0")
        with suppress(UnusableRowError):
            if re.fullmatch("[0-9]{1,9}", gold):
                numbered.append((gold, cells.read_choices(cells.unpack(cell(row.values, layout.choices)))[1]))
    if all(gold in texts for gold, texts in numbered) and any(
        int(gold) > len(texts) for gold, texts in numbered
    ):
        return None
    from_one = all(int(gold) > 0 for gold, _ in numbered) and any(
        int(g) == len(texts) for g, texts in numbered
    )
    return int(from_one)
