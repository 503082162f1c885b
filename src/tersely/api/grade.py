"""`tersely grade`."""

import logging
from pathlib import Path

from tersely.data.cells import UnusableRowError, read_gold, unpack
from tersely.data.records import read_fields
from tersely.errors import InputError
from tersely.types import ExtractMode, Grade, Problem
from tersely.verifiers.math.verifier import MathVerifier

log = logging.getLogger(__name__)


def grade(
    response: str, gold: str, *, extract: ExtractMode = "committed", opens_thinking: bool = False
) -> Grade:
    """Grade one finished response against its gold. It is safe to call from any thread.

    The arguments that are not listed here are those of `train`.

    Args:
        response: The response's text, with any thinking.
        gold: The right answer.
        opens_thinking: The prompt ended inside a think tag, so the response starts as thinking.

    Example:
        >>> tersely.grade("The answer is 1/2.", "0.5").correct
        True
    """
    return MathVerifier(extract).grade(response, Problem("", (), gold), opens_thinking=opens_thinking)


def grade_file(file: Path, extract: ExtractMode, opens_thinking: bool) -> list[Grade]:
    """Grade each row. A gold is read as in training data, and an unusable one gives the status `error`."""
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
