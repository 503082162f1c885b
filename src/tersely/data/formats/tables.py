"""The rows of a CSV or TSV file, or of a workbook."""

import csv
import io
import logging
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from tersely.data.formats.decimal_commas import has_decimal_commas, with_decimal_points
from tersely.data.formats.row import Dialect, Row, Table
from tersely.data.formats.workbook import read_sheets

log = logging.getLogger(__name__)

IsHeader = Callable[[list[str]], bool]

_LINES_BEFORE_HEADER = 20
_BARE_COLUMNS = ["question", "answer"]


def read_delimited(text: str, dialect: Dialect) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    lines = io.StringIO(text, newline=None).readlines()
    if not text.strip():
        return iter(())
    start, delimiter = _find_header(lines[:_LINES_BEFORE_HEADER], dialect.is_header)
    return _rows(list(_records(lines, start, delimiter)), dialect, delimiter)


def read_workbook(content: bytes, dialect: Dialect) -> Iterator[Row]:
    is_header = dialect.is_header
    sheets = {name: rows for name, rows in read_sheets(content).items() if any(map(any, rows))}
    headers = {
        name: next(
            (i for i, row in enumerate(rows[:_LINES_BEFORE_HEADER]) if _names_columns(row, is_header)), None
        )
        for name, rows in sheets.items()
    }
    named = [name for name, start in headers.items() if start is not None]
    if len(named) > 1:
        raise ValueError(
            f"the sheets {' and '.join(map(repr, named))} all hold problems, and a file should hold one"
        )
    for name in named or list(sheets)[:1]:
        rows = sheets[name]
        start = (headers[name] or 0) if named else next(index for index, row in enumerate(rows) if any(row))
        yield from _rows([*enumerate(rows[start:], start + 1)], dialect, None)


def _records(lines: list[str], start: int, delimiter: str) -> Iterator[tuple[int, list[Any] | None]]:
    """Yield each record's line and cells. A quote that does not enclose a whole cell is plain text.

    The cells are None where a quote that should be text may have closed far below, and swallowed rows.
    """
    mark = re.escape(delimiter)
    field = rf'(?: *+"(?:[^"]++|"")*+" *+|(?! *")[^{mark}\n]*+)'
    well_formed = re.compile(rf"{field}(?:{mark}{field})*+\n?")
    while start < len(lines):
        following = (lines[index] for index in range(start, len(lines)))
        reader = csv.reader(following, delimiter=delimiter, skipinitialspace=True)
        cells = next(reader)
        own = lines[start : start + reader.line_num]
        if '"' in own[0] and not well_formed.fullmatch("".join(own)):
            cells, own = own[0].split(delimiter), own[:1]
        like_rows = all(line.count(delimiter) == len(cells) - 1 > 0 and ", " not in line for line in own)
        swallowed = like_rows and len(own) > (2 if delimiter == "," else 1)
        yield start + 1, None if swallowed else [cell.strip() for cell in cells]
        start += len(own)


def _rows(records: list[tuple[int, Any]], dialect: Dialect, delimiter: str | None) -> Iterator[Row]:
    """Name the cells of the records by the first one, unless that is a problem already."""
    names = _column_names(map(str, records[0][1] or ["", "?"]))
    if (
        len(names) == 2
        and not dialect.is_header(names)
        and re.search(r"\?|(?:\S+ ){3}|\d ?[-+*/] ?\d", names[0])
    ):
        log.warning("The file has no header line, so its two columns are read as question and answer.")
        names, records = _BARE_COLUMNS, [(0, _BARE_COLUMNS), *records]
    found: dict[int, dict[str, Any] | str] = {}
    for line, cells in records[1:]:
        if cells is None:
            found[line] = "a quote that opens it closes only in a later row; close it, or write it twice"
        elif delimiter and any(cells[len(names) :]):
            found[line] = f"it has more cells than the header; quote any text that holds {delimiter!r}"
        elif any(cell != "" for cell in cells) and cells[: len(names)] != names:
            found[line] = dict(zip(names, [*cells, *[""] * len(names)], strict=False))
    whole = [values for values in found.values() if isinstance(values, dict)]
    commas = dialect.decimal_comma
    if commas is None:
        commas = has_decimal_commas(whole, delimiter)
    if commas:
        with_decimal_points(whole)
    table = Table(delimiter, commas)
    return (
        Row(line, {}, held) if isinstance(held, str) else Row(line, held, table=table)
        for line, held in found.items()
    )


def _find_header(lines: list[str], is_header: IsHeader) -> tuple[int, str]:
    """Find the first line that names our columns, below any title; failing that, the first line with text."""
    splits = [
        (index, delimiter, next(csv.reader([line], delimiter=delimiter, skipinitialspace=True)))
        for index, line in enumerate(lines)
        for delimiter in ",;\t|"
        if line.strip(",;|\t\n ") and not line.lower().startswith("sep=")
    ]
    if not splits:
        raise ValueError("it has no header line")
    named = [split for split in splits if len(split[2]) > 1 and is_header(split[2])]
    index, delimiter, _ = named[0] if named else max(splits[:4], key=lambda split: len(split[2]))
    return index, delimiter


def _names_columns(cells: list[Any], is_header: IsHeader) -> bool:
    return sum(cell != "" for cell in cells) > 1 and is_header(list(map(str, cells)))


def _column_names(cells: Iterable[str]) -> list[str]:
    names = [name.strip() for name in cells]
    while not names[-1]:
        names.pop()
    if repeated := [name for name in names if name and names.count(name) > 1]:
        raise ValueError(f"two columns are named '{repeated[0]}'")
    return names
