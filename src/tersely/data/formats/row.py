"""A row of a file, and what a reader must be told to find it."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Dialect:
    """How to read a file. `is_header` says whether some cells look like the names of our columns."""

    is_header: Callable[[list[str]], bool]
    encoding: str | None = None
    decimal_comma: bool | None = None


@dataclass(frozen=True)
class Table:
    """How a table was written. A workbook has no `delimiter`, and `decimal_comma` is None if unclear."""

    delimiter: str | None
    decimal_comma: bool | None


@dataclass(frozen=True, slots=True)
class Row:
    """One record of a file. `line` counts records if there are no lines, and `fault` says why it is empty."""

    line: int
    values: dict[str, Any]
    fault: str | None = None
    table: Table | None = None


@dataclass(frozen=True)
class File:
    """The rows of a file, its encoding if it is text, and the folder in which its relative paths start."""

    rows: list[Row]
    encoding: str | None = None
    folder: Path = field(default_factory=Path.cwd)


def as_row(line: int, record: Any) -> Row:
    return Row(line, record) if isinstance(record, dict) else Row(line, {}, "it is not an object with fields")


def number_records(records: Iterable[Any]) -> Iterator[Row]:
    return (as_row(line, record) for line, record in enumerate(records, 1))
