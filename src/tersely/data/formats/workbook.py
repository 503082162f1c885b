"""The cells of an Excel workbook."""

import datetime
import io
import warnings
import zipfile
from collections.abc import Iterator
from typing import Any
from xml.etree.ElementTree import ParseError


def read_sheets(content: bytes) -> dict[str, list[list[Any]]]:
    """Read the rows of each visible sheet. A formula gives its last saved value."""
    from openpyxl import load_workbook

    try:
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
    return ([_value(cell) for cell in row] for row in sheet.iter_rows(min_row=1, min_col=1))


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
