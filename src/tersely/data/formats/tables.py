"""Reading the rows of a CSV or TSV file, or of an Excel workbook."""

import csv
import datetime
import io
import logging
import re
import warnings
import zipfile
from collections.abc import Callable, Iterable, Iterator
from typing import Any
from xml.etree.ElementTree import ParseError

from tersely.data.formats.row import MOST_COLUMNS, MOST_EXPANSION, Dialect, Row, Table, most_unpacked
from tersely.data.formats.spreadsheets import has_decimal_commas, rewrite_decimal_commas

log = logging.getLogger(__name__)

IsHeader = Callable[[list[str]], bool]

_LINES_BEFORE_HEADER = 20
_BARE_COLUMNS = ["question", "answer"]
_LIKE_A_QUESTION = re.compile(r"\?|(?:\S+ ){3}|\d ?[-+*/] ?\d")
_ROWS_FOR_THE_WIDTH = 100  # these include the header, and a column with no header is never read
_USUAL_WIDTH = 26


def read_delimited(text: str, dialect: Dialect) -> Iterator[Row]:
    """Read a CSV or TSV file. The delimiter is detected, and any title above the header is skipped."""
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    lines = io.StringIO(text, newline=None).readlines()
    if not text.strip():
        return iter(())
    start, delimiter = _find_header(lines[:_LINES_BEFORE_HEADER], dialect.is_header)
    return _rows(list(_records(lines, start, delimiter)), dialect, delimiter)


def _records(lines: list[str], start: int, delimiter: str) -> Iterator[tuple[int, list[Any] | None]]:
    """Yield each record's line and cells. A quote that does not enclose a whole cell is plain text.

    The cells are None where a stray quote seems to have swallowed the rows below it.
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
    """Turn records into rows. The first record names the columns, unless it looks like a problem itself."""
    names = _column_names(map(str, records[0][1] or ["", "?"]))
    if len(names) == 2 and not dialect.is_header(names) and _LIKE_A_QUESTION.search(names[0]):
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
        rewrite_decimal_commas(whole)
    table = Table(delimiter, commas)
    return (
        Row(line, {}, held) if isinstance(held, str) else Row(line, held, table=table)
        for line, held in found.items()
    )


def _find_header(lines: list[str], is_header: IsHeader) -> tuple[int, str]:
    """Return the index and the delimiter of the first line with known column names, or else with any text."""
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


def _column_names(cells: Iterable[str]) -> list[str]:
    names = [name.strip() for name in cells]
    while not names[-1]:
        names.pop()
    if repeated := [name for name in names if name and names.count(name) > 1]:
        raise ValueError(f"two columns are named '{repeated[0]}'")
    return names


def read_workbook(content: bytes, dialect: Dialect) -> Iterator[Row]:
    """Read the one sheet of an Excel workbook that has a header, or else the first that holds anything."""
    sheets = {name: rows for name, rows in read_sheets(content).items() if any(map(any, rows))}
    headers = {name: _header_row(rows, dialect.is_header) for name, rows in sheets.items()}
    named = [name for name, start in headers.items() if start is not None]
    if len(named) > 1:
        listed = " and ".join(map(repr, named))
        raise ValueError(f"the sheets {listed} all hold problems, and a file should hold one")
    for name in named or list(sheets)[:1]:
        rows = sheets[name]
        start = (headers[name] or 0) if named else next(index for index, row in enumerate(rows) if any(row))
        yield from _rows([*enumerate(rows[start:], start + 1)], dialect, None)


def read_sheets(content: bytes) -> dict[str, list[list[Any]]]:
    """Read the rows of each visible sheet. A formula gives its last saved value."""
    from openpyxl import load_workbook

    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            if sum(part.file_size for part in archive.infolist()) > most_unpacked(len(content)):
                raise ValueError(
                    f"it unpacks to more than {MOST_EXPANSION} times its size, which is the limit"
                )
        with warnings.catch_warnings(action="ignore"):  # about styles and extensions, which hold no problems
            book = load_workbook(io.BytesIO(content), read_only=True, data_only=True)
            visible = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
            return {sheet.title: list(_sheet_rows(sheet)) for sheet in visible}
    except (zipfile.BadZipFile, KeyError, ParseError) as error:
        raise ValueError("it is not an .xlsx workbook") from error


def _header_row(rows: list[list[Any]], is_header: IsHeader) -> int | None:
    for index, cells in enumerate(rows[:_LINES_BEFORE_HEADER]):
        if sum(cell != "" for cell in cells) > 1 and is_header(list(map(str, cells))):
            return index
    return None


def _sheet_rows(sheet: Any) -> Iterator[list[Any]]:
    sheet.reset_dimensions()  # some programs state them wrongly
    # Each row would be padded up to its last cell, which may be an empty formatted one in column 16,384.
    first_rows = sheet.iter_rows(max_row=_ROWS_FOR_THE_WIDTH, values_only=True)
    filled = (column for row in first_rows for column, value in enumerate(row, 1) if value is not None)
    if (width := max(filled, default=_USUAL_WIDTH)) > MOST_COLUMNS:
        raise ValueError(
            f"the sheet '{sheet.title}' has more than {MOST_COLUMNS:,} columns, which is the limit"
        )
    return ([_value(cell) for cell in row] for row in sheet.iter_rows(min_row=1, min_col=1, max_col=width))


def _value(cell: Any) -> Any:
    """Return what the sheet shows, where that differs in meaning from what it stores."""
    value = cell.value
    if isinstance(value, datetime.time):
        return value.strftime("%H:%M:%S" if value.second else "%H:%M")
    if isinstance(value, float | int) and "%" in (cell.number_format or ""):
        return f"{100 * value:.12g}%"
    if isinstance(value, float):  # a sheet keeps 15 digits; the rest is rounding
        return float(f"{value:.15g}")
    return value.strip() if isinstance(value, str) else "" if value is None else value
