"""Reading a file into rows that remember their line."""

import csv
import gzip
import logging
import zlib
from collections.abc import Iterator
from pathlib import Path

from tersely.data.formats.json_rows import read_json
from tersely.data.formats.row import Dialect, File, Row, number_records
from tersely.data.formats.tables import read_delimited, read_workbook
from tersely.data.formats.text import decode, detect_encoding
from tersely.errors import InputError, first_line

log = logging.getLogger(__name__)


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


def format_of(path: Path) -> str | None:
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    return suffix if suffix in _FORMATS else None


def read_file(path: Path, dialect: Dialect) -> File:
    suffix = format_of(path)
    if suffix is None:
        raise InputError(f"Cannot tell the format of '{path}'. Use one of: {', '.join(_FORMATS)}.")
    try:
        content = _content(path)
        if suffix in _BINARY_READERS:
            return File(list(_BINARY_READERS[suffix](content, dialect)))
        encoding = dialect.encoding or detect_encoding(content)
        if not (dialect.encoding or encoding.startswith("utf") or content.isascii()):
            log.warning(
                f"'{path.name}' is read as {encoding}. If its text looks wrong, use --set encoding=NAME."
            )
        return File(list(_TEXT_READERS[suffix](decode(content, encoding), dialect)), encoding)
    except InputError:
        raise
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(
            f"Cannot read '{path}': line {line} is not valid {encoding}. Name its encoding with "
            "--set encoding=NAME, or save it again as UTF-8."
        ) from error
    except (OSError, EOFError, ValueError, RecursionError, csv.Error, zlib.error) as error:
        raise InputError(
            f"Cannot read '{path}': {first_line(error)}. Repair it, or save it again."
        ) from error


def _content(path: Path) -> bytes:
    content = path.read_bytes()
    if content.startswith(b"version https://git-lfs"):
        raise InputError(f"'{path}' is only a Git LFS pointer to the data. Fetch that with `git lfs pull`.")
    return gzip.decompress(content) if content.startswith(b"\x1f\x8b") else content
