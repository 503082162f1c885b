"""Reading a file into rows that remember their line."""

import csv
import gzip
import io
import json
import logging
import zlib
from collections.abc import Iterator
from pathlib import Path

from tersely.data.formats.json_rows import read_json
from tersely.data.formats.row import Dialect, File, Row, number_records
from tersely.data.formats.tables import read_delimited, read_workbook
from tersely.data.formats.text import decode, table_encoding
from tersely.data.limits import MOST_EXPANSION, most_unpacked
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
    folder = path.parent.resolve()
    try:
        content = _content(path)
        if suffix in _BINARY_READERS:
            return File(list(_BINARY_READERS[suffix](content, dialect)), folder=folder)
        read = _TEXT_READERS[suffix]
        encoding = dialect.encoding or (json.detect_encoding if read is read_json else table_encoding)(
            content
        )
        if not (dialect.encoding or encoding.startswith("utf")):
            log.warning(
                f"'{path.name}' is read as {encoding}. If its text looks wrong, use --set encoding=NAME."
            )
        return File(list(read(decode(content, encoding), dialect)), encoding, folder)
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
