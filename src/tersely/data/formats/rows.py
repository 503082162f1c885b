"""Reading a file into rows that remember their line."""

import codecs
import csv
import gzip
import io
import json
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tersely.data.formats.decimal_commas import with_decimal_points
from tersely.data.formats.workbook import read_sheets
from tersely.errors import InputError, first_line

_LINES_BEFORE_HEADER = 20
_BOMS = {codecs.BOM_UTF8: "utf-8-sig", codecs.BOM_UTF16_LE: "utf-16", codecs.BOM_UTF16_BE: "utf-16"}
_FENCE = re.compile(r"\A\s*?^```\w*[ \t\r]*$|^```\s*\Z", re.MULTILINE)
# What people add to JSON by hand: comment lines, and a comma before a closing bracket.
_HAND_EDITS = re.compile(r"""("(?:[^"\\\n]|\\.)*")|^[ \t]*(?://|#).*|,(?=\s*[\]}])""", re.MULTILINE)

# Says whether some cells look like the names of our columns.
IsHeader = Callable[[list[str]], bool]


@dataclass(frozen=True, slots=True)
class Row:
    """One record of a file. `line` counts records if there are no lines, and `fault` says why it is empty."""

    line: int
    values: dict[str, Any]
    fault: str | None = None


def format_of(path: Path) -> str | None:
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    return suffix if suffix in _READERS else None


def read_rows(path: Path, is_header: IsHeader) -> list[Row]:
    suffix = format_of(path)
    if suffix is None:
        raise InputError(f"Cannot tell the format of '{path}'. Use one of: {', '.join(_READERS)}.")
    try:
        content = path.read_bytes()
        if content.startswith(b"\x1f\x8b"):
            content = gzip.decompress(content)
        return list(_READERS[suffix](content, is_header))
    except (OSError, EOFError, ValueError, RecursionError, csv.Error, zlib.error) as error:
        raise InputError(
            f"Cannot read '{path}': {first_line(error)}. Repair it, or save it again."
        ) from error


def number_records(records: Iterable[Any]) -> Iterator[Row]:
    return (_row(line, record) for line, record in enumerate(records, 1))


def _row(line: int, record: Any) -> Row:
    return Row(line, record) if isinstance(record, dict) else Row(line, {}, "it is not an object with fields")


def _text(content: bytes) -> str:
    """Decode a file, and drop the Markdown fence that comes with text copied from a chat."""
    text = _decoded(content)
    if text[:100].lstrip().startswith("```"):
        return _FENCE.sub(lambda fence: "\n" * fence[0].count("\n"), text)
    return text


def _decoded(content: bytes) -> str:
    encoding = next((name for bom, name in _BOMS.items() if content.startswith(bom)), None)
    if encoding is None and b"\0" in content[:2]:
        encoding = "utf-16-be" if content[0] == 0 else "utf-16-le"
    try:
        return content.decode(encoding or "utf-8")
    except UnicodeDecodeError as error:
        # Spreadsheets on Windows save cp1252. Damaged UTF-8, which also has good sequences, is not that.
        if encoding is None and content.decode(errors="ignore").isascii():
            return content.decode("cp1252")
        line = content.count(b"\n", 0, error.start) + 1
        raise ValueError(f"line {line} is not valid {error.encoding.upper()}") from None


def _json(content: bytes, is_header: IsHeader) -> Iterator[Row]:
    """Read one object a line, or one document, since files go by either name."""
    text = _text(content)
    try:
        document = json.loads(text)
    except json.JSONDecodeError as error:
        rows = list(_json_lines(text))
        if any(row.fault for row in rows):
            with suppress(json.JSONDecodeError):
                return number_records(_records(_loads(text), is_header))
        if rows and (text.lstrip().startswith("[") or all(row.fault for row in rows)):
            raise ValueError(f"line {error.lineno} is not valid JSON ({error.msg})") from None
        return iter(rows)
    return number_records(_records(document, is_header))


def _loads(text: str) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError:
        return json.loads(_HAND_EDITS.sub(r"\1", text))


def _json_lines(text: str) -> Iterator[Row]:
    for line, content in enumerate(io.StringIO(text, newline=None), 1):
        content = content.strip().lstrip("\ufeff").removesuffix(",")
        if content and not content.startswith(("#", "//")):
            try:
                yield _row(line, _loads(content))
            except (ValueError, RecursionError) as error:
                yield Row(line, {}, f"it is not valid JSON ({getattr(error, 'msg', 'nested too deeply')})")


def _records(document: Any, is_header: IsHeader) -> list[Any]:
    """Find the records of a list, of an object that wraps one, of a table by columns, or of objects by id."""
    if not isinstance(document, dict):
        return document if isinstance(document, list) else [document]
    values = list(document.values())
    wrapped = [
        value
        for value in values
        if isinstance(value, list)
        and value
        and isinstance(value[0], dict)
        and not {"role", "from"} & {*value[0]}
    ]
    # A file of one row may have lists of objects too: its messages, its tools, or its gold.
    asks = is_header(
        [key for key, value in document.items() if isinstance(value, str) or _is_conversation(value)]
    )
    is_logged_call = isinstance(request := document.get("request"), dict) and "messages" in request
    if is_logged_call or (asks and not any(is_header([*records[0]]) for records in wrapped)):
        return [document]
    if len(wrapped) > 1:
        raise ValueError("it holds several lists of records, and a file should hold one")
    if wrapped:
        return wrapped[0]
    if values and all(isinstance(value, dict) for value in values):
        if not all(key.isdigit() for key in values[0]):
            return values
        return [{name: column.get(key) for name, column in document.items()} for key in values[0]]
    if len(values) > 1 and all(isinstance(value, list) and len(value) == len(values[0]) for value in values):
        return [dict(zip(document, record, strict=True)) for record in zip(*values, strict=True)]
    return [document]


def _is_conversation(value: Any) -> bool:
    return isinstance(value, list) and any(isinstance(turn, dict) and "role" in turn for turn in value[:1])


def _delimited(content: bytes, is_header: IsHeader) -> Iterator[Row]:
    text = _text(content)
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    lines = io.StringIO(text, newline=None).readlines()
    if not text.strip():
        return
    start, delimiter = _find_header(lines[:_LINES_BEFORE_HEADER], is_header)
    reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True)
    names = _column_names(next(reader))
    rows = []
    line = start + reader.line_num + 1
    for cells in reader:
        cells = [cell.strip() for cell in cells]
        if any(cells[len(names) :]):
            fault = f"it has more cells than the header; quote any text that holds '{delimiter}'"
            rows.append(Row(line, {}, fault))
        elif any(cells) and cells[: len(names)] != names:
            rows.append(Row(line, dict(zip(names, [*cells, *[""] * len(names)], strict=False))))
        line = start + reader.line_num + 1
    if delimiter == ";":
        with_decimal_points([row.values for row in rows])
    yield from rows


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


def _workbook(content: bytes, is_header: IsHeader) -> Iterator[Row]:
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
        names = _column_names(map(str, rows[start]))
        for line, cells in enumerate(rows[start + 1 :], start + 2):
            if any(cell != "" for cell in cells) and cells[: len(names)] != names:
                yield Row(line, dict(zip(names, [*cells, *[""] * len(names)], strict=False)))


def _names_columns(cells: list[Any], is_header: IsHeader) -> bool:
    return sum(cell != "" for cell in cells) > 1 and is_header(list(map(str, cells)))


def _column_names(cells: Iterable[str]) -> list[str]:
    names = [name.strip() for name in cells]
    while not names[-1]:
        names.pop()
    if repeated := [name for name in names if name and names.count(name) > 1]:
        raise ValueError(f"two columns are named '{repeated[0]}'")
    return names


def _parquet(content: bytes, _: IsHeader) -> Iterator[Row]:
    from pyarrow import BufferReader, parquet

    return number_records(parquet.ParquetFile(BufferReader(content)).read().to_pylist())


_READERS: dict[str, Callable[[bytes, IsHeader], Iterator[Row]]] = {
    ".jsonl": _json,
    ".ndjson": _json,
    ".json": _json,
    ".csv": _delimited,
    ".tsv": _delimited,
    ".xlsx": _workbook,
    ".parquet": _parquet,
}
