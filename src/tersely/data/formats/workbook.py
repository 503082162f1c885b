"""The cells of an Excel workbook."""

import datetime
import io
import warnings
import zipfile
from collections.abc import Iterator
from typing import Any
from xml.etree.ElementTree import ParseError

from tersely.data.limits import MOST_COLUMNS, MOST_EXPANSION, most_unpacked

_ROWS_FOR_THE_WIDTH = 100  # the header is among them, and a cell that has none above it is never read
_USUAL_WIDTH = 26


def read_sheets(content: bytes) -> dict[str, list[list[Any]]]:
    """Read the rows of each visible sheet. A formula gives its last saved value."""
    from openpyxl import load_workbook

    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            if sum(part.file_size for part in archive.infolist()) > most_unpacked(len(content)):
                raise ValueError(
                    f"it unpacks to more than {MOST_EXPANSION} times its size, which is the limit"
                )
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about styles and extensions, which hold no problems
            book = load_workbook(io.BytesIO(content), read_only=True, data_only=True)
            return {
                sheet.title: list(_rows(sheet)) for sheet in book.worksheets if sheet.sheet_state == "visible"
            }
    except (zipfile.BadZipFile, KeyError, ParseError) as error:
        raise ValueError("it is not an .xlsx workbook") from error


def _rows(sheet: Any) -> Iterator[list[Any]]:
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
