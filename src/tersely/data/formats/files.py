"""Reading a file of any supported format into rows that remember their line."""

import csv
import gzip
import io
import json
import logging
import re
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import chardet

from tersely.core.errors import InputError, first_line
from tersely.core.rows import cell
from tersely.data.formats.json_rows import read_json
from tersely.data.formats.row import (
    MOST_EXPANSION,
    Dialect,
    File,
    Row,
    most_unpacked,
    number_records,
    within_limits,
)
from tersely.data.formats.tables import read_delimited, read_workbook

log = logging.getLogger(__name__)

# These are what editors and spreadsheets save. Left to choose from all, chardet often picks a rare one.
_ENCODINGS = (
    "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1250", "cp1251", "cp1252",
    "cp1253", "cp1254", "cp1255", "cp1256", "mac-roman", "gb18030", "big5", "cp932", "cp949",
)  # fmt: skip
_ASCII = re.compile(r"[\x00-\x7f]+")
_FENCE = re.compile(r"\A\s*?^```\w*[ \t\r]*$|^```\s*\Z", re.MULTILINE)


def _read_parquet(content: bytes, _: Dialect) -> Iterator[Row]:
    from pyarrow import BufferReader, parquet

    return number_records(parquet.ParquetFile(BufferReader(content)).read().to_pylist())


_TEXT_READERS = {
    ".jsonl": read_json,
    ".ndjson": read_json,
    ".json": read_json,
    ".csv": read_delimited,
    ".tsv": read_delimited,
}
_BINARY_READERS = {".xlsx": read_workbook, ".parquet": _read_parquet}
_FORMATS = (*_TEXT_READERS, *_BINARY_READERS)


def read_fields(
    file: str | Path, fields: Sequence[str], encoding: str | None = None, decimal_comma: bool | None = None
) -> list[tuple[Row, list[Any]]]:
    """Read a file whose every row must have the `fields`, and return each row with its values for them.

    A bad row raises `InputError` and is not skipped, since callers match their results to the rows by order.
    """
    path = Path(file)
    if not path.is_file():
        raise InputError(f"There is no file '{file}'. Check the path.")
    wanted = " and ".join(f"`{field}`" for field in fields)
    found = []
    dialect = Dialect(
        lambda cells: fields[0] in (text.strip().lower() for text in cells), encoding, decimal_comma
    )
    for row in map(within_limits, read_file(path, dialect).rows):
        values = [cell(row.values, field) for field in fields]
        if row.fault or None in values:
            fault = row.fault or f"it has no `{fields[values.index(None)]}`"
            raise InputError(f"'{file}', line {row.line}: {fault}. Give each row {wanted}.")
        found.append((row, values))
    if not found:
        raise InputError(f"'{file}' has no rows. Give it rows with {wanted}.")
    return found


def format_of(path: Path) -> str | None:
    """Return the suffix that tells a file's format, ignoring `.gz`, or None for an unknown format."""
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    return suffix if suffix in _FORMATS else None


def read_file(path: Path, dialect: Dialect) -> File:
    """Read a file's rows, or raise `InputError`. A row that alone is damaged comes back with its `fault`."""
    suffix = format_of(path)
    if suffix is None:
        raise InputError(f"Cannot tell the format of '{path}'. Use one of: {', '.join(_FORMATS)}.")
    folder = path.parent.resolve()
    try:
        content = _content(path)
        if suffix in _BINARY_READERS:
            return File(list(_BINARY_READERS[suffix](content, dialect)), folder=folder)
        read = _TEXT_READERS[suffix]
        detect_encoding = json.detect_encoding if read is read_json else _table_encoding
        encoding = dialect.encoding or detect_encoding(content)
        if not (dialect.encoding or encoding.startswith("utf")):
            log.warning(
                f"'{path.name}' is read as {encoding}. If its text looks wrong, use --set encoding=NAME."
            )
        return File(list(read(_decode(content, encoding), dialect)), encoding, folder)
    except InputError:
        raise
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(error.encoding, "replace").count("\n") + 1
        raise InputError(
            f"Cannot read '{path}': line {line} is not valid {encoding}. Mend that line, or "
            "if the file has another encoding, name it with --set encoding=NAME."
        ) from error
    except (OSError, EOFError, ValueError, RecursionError, csv.Error, zlib.error) as error:
        raise InputError(
            f"Cannot read '{path}': {first_line(error)}. Repair it, or save it again."
        ) from error


def _decode(content: bytes, encoding: str) -> str:
    """Decode a file, and drop the Markdown fence that comes with text copied from a chat."""
    text = content.decode(encoding).removeprefix("\ufeff")
    if text[:100].lstrip().startswith("```"):
        return _FENCE.sub(lambda fence: "\n" * fence[0].count("\n"), text)
    return text


def _content(path: Path) -> bytes:
    content = path.read_bytes()
    if content.startswith(b"version https://git-lfs"):
        raise InputError(f"'{path}' is only a Git LFS pointer to the data. Fetch that with `git lfs pull`.")
    if not content.startswith(b"\x1f\x8b"):
        return content
    most = most_unpacked(len(content))
    if len(unpacked := gzip.GzipFile(fileobj=io.BytesIO(content)).read(most + 1)) > most:
        raise InputError(
            f"'{path}' unpacks to more than {MOST_EXPANSION} times its size, which is the limit. If it is "
            "sound, unpack it with gunzip first."
        )
    return unpacked


def _table_encoding(content: bytes) -> str:
    """Guess a table's encoding. UTF-8 with a few damaged bytes counts as UTF-8, so the damage is reported."""
    if b"\0" not in content:
        beyond_ascii = _ASCII.sub("", content.decode(errors="replace"))
        if 2 * beyond_ascii.count("\ufffd") <= len(beyond_ascii):
            return "utf-8"
    found = chardet.detect(
        content, max_bytes=len(content) + 1, include_encodings=_ENCODINGS, compat_names=False
    )
    return found["encoding"] or "utf-8"  # it names none for text that holds many control characters
