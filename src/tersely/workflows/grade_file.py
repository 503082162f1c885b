"""`tersely grade`."""

import logging
from pathlib import Path

from tersely.errors import InputError
from tersely.grading.grader import grade
from tersely.problems.cells import UnusableRowError, read_gold, unpack
from tersely.problems.records import read_fields
from tersely.types import ExtractMode, Grade

log = logging.getLogger(__name__)


def grade_file(file: Path, extract: ExtractMode, opens_thinking: bool) -> list[Grade]:
    """A gold is read as in training data. One that cannot be used gives its row the status `error`."""
    grades = []
    for line, (gold, response) in read_fields(file, ("gold", "response")):
        if not isinstance(response, str | int | float):
            raise InputError(f"'{file}', line {line}: its response is not text. Give each row one response.")
        try:
            gold = read_gold(unpack(gold))[0]
        except UnusableRowError as error:
            log.warning("Line %d is not graded: %s.", line, error)
            grades.append(Grade("error"))
        else:
            grades.append(grade(str(response), gold, extract=extract, opens_thinking=opens_thinking))
    return grades
