"""Reading a file whose every row must have certain fields, as `grade` and `conformance` take."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tersely.data.formats.row import Dialect, Row
from tersely.data.formats.rows import read_file
from tersely.data.limits import within_limits
from tersely.errors import InputError
from tersely.rows import cell


def read_fields(
    file: str | Path, fields: Sequence[str], encoding: str | None = None, decimal_comma: bool | None = None
) -> list[tuple[Row, list[Any]]]:
    """Read each row and its values for `fields`. Results match rows by order, so none is skipped."""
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
