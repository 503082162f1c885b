"""Detecting what spreadsheets do to numbers.

Some locales write 1.234,5 for 1234.5. A gold may also no longer be what its author wrote, because it was
turned into a date, rounded, or split at a comma.
"""

import logging
import re
from collections.abc import Sequence
from typing import Any

from tersely.core.rows import cell
from tersely.data.formats.row import Row, Table

log = logging.getLogger(__name__)

_ADVICE = "set columns.decimal_comma to true or false"

_EUROPEAN = re.compile(r"-?(?:\d+|[1-9]\d{0,2}(?:[. \u00a0\u202f']\d{3})+)(?:,\d+(?:[eE][-+]?\d+)?)?%?")
_EITHER = re.compile(r"-?[1-9]\d{0,2}[.,]\d{3}")
_OR_A_LIST = re.compile(r"-?\d+,(?:0|[1-9]\d*)")
_ENGLISH = re.compile(r"-?[\d,]*\.\d+(?:[eE][-+]?\d+)?|-?\d{1,3}(?:,\d{3}){2,}")
_QUANTITY = re.compile(
    r"(?P<currency>(?:[€$£]\s?)?)(?P<number>-?[\d.,].*?)(?P<unit>(?:\s?[€$£]|\s[^\W\d_]+)?)"
)
_LONGEST_NUMBER = 40

_AS_WRITTEN = "or set columns.literal_golds=true"
_MONTH = "(?:jan|feb|m[aä]r|apr|ma[yi]|jun|jul|aug|sep|o[ck]t|nov|de[cz])"
_DATE = re.compile(
    rf"\d\d?(?:-|\. ?){_MONTH}(?:-\d\d(?:\d\d)?)?|{_MONTH}-\d\d|\d\d?([/.])\d\d?\1(?:19|20)?\d\d"
    r"|\d{4}-\d\d-\d\d[ T]00:00:00",
    re.IGNORECASE,
)
# A spreadsheet shows a number of twelve digits or more like this, and saves what it shows.
_ROUNDED = re.compile(r"-?\d(?:\.\d+)?E\+(?:1[1-9]|[2-9]\d)")
_MOST_EXACT = 10**15


def has_decimal_commas(rows: Sequence[dict[str, Any]], delimiter: str | None) -> bool | None:
    """Tell from a table's numbers whether it writes 2,5 for 2.5. Return None if they do not show it."""
    numbers = {found["number"] for *_, found in _marked_numbers(rows)}
    either = sorted(filter(_EITHER.fullmatch, numbers))
    or_lists = sorted(filter(_OR_A_LIST.fullmatch, numbers.difference(either)))
    clear = numbers.difference(either, or_lists)
    european, english = any(map(_EUROPEAN.fullmatch, clear)), any(map(_ENGLISH.fullmatch, clear))
    both_marks = bool(or_lists) and any("." in number for number in either)
    if delimiter == ",":  # commas between cells suggest decimal points, unless the numbers speak against it
        return None if (european or both_marks) and not english else False
    if european or english:
        return None if european and english else european
    if not or_lists:
        return None if either and delimiter == ";" else False
    if delimiter != ";" or both_marks:
        return None
    log.warning(
        f"The file has semicolons, so {or_lists[0]} is read as a decimal, not a list; to decide, {_ADVICE}."
    )
    return True


def rewrite_decimal_commas(rows: Sequence[dict[str, Any]]) -> None:
    """Rewrite the numbers that have decimal commas with decimal points, in place."""
    for row, name, found in _marked_numbers(rows):
        if _EUROPEAN.fullmatch(found["number"]):
            number = re.sub(r"[^-+\d,eE%]", "", found["number"]).replace(",", ".")
            row[name] = f"{found['currency']}{number}{found['unit']}"


def _has_european_form(text: str) -> bool:
    return bool((found := _marked_number(text)) and _EUROPEAN.fullmatch(found["number"]))


def _marked_numbers(rows: Sequence[dict[str, Any]]) -> list[tuple[dict[str, Any], str, re.Match[str]]]:
    return [(row, key, found) for row in rows for key, text in row.items() if (found := _marked_number(text))]


def _marked_number(cell: Any) -> re.Match[str] | None:
    """Match a cell that is a number with a point or a comma, and perhaps with a currency or a unit."""
    marked = isinstance(cell, str) and len(cell) <= _LONGEST_NUMBER and ("," in cell or "." in cell)
    return _QUANTITY.fullmatch(cell) if marked else None


def damaged_golds(rows: Sequence[Row], column: str) -> dict[int, str]:
    """Map the line of each row whose gold a spreadsheet or a missing quote may have changed to the reason."""
    rows = [row for row in rows if row.table]
    if not rows or not (table := rows[0].table):
        return {}
    split = _split_at_thousands(rows, column) if table.delimiter == "," else {}
    return split | {row.line: reason for row in rows if (reason := _damage(cell(row.values, column), table))}


def _damage(gold: Any, table: Table) -> str | None:
    text, as_text = str(gold), f"format the column as text, {_AS_WRITTEN}"
    if table.decimal_comma is None and isinstance(gold, str) and _has_european_form(gold):
        return f"its gold {text} may be a decimal, a list or thousands; {_ADVICE}"
    if _DATE.fullmatch(text):
        return f"its gold {text} is a date, which a spreadsheet makes of 1/2; {as_text}"
    if _ROUNDED.fullmatch(text) or (isinstance(gold, int | float) and abs(gold) >= _MOST_EXACT):
        return f"its gold {text} was probably rounded by a spreadsheet; {as_text}"
    if re.fullmatch("#{3,}|null", text):
        return f"its gold is {text}, which a table holds in place of a value; fill it in, {_AS_WRITTEN}"
    return None


def _split_at_thousands(rows: Sequence[Row], column: str) -> dict[int, str]:
    """Find an unquoted 2,500, whose 500 has gone into a next column that otherwise holds no numbers."""
    names = [*rows[0].values]
    if column not in names[:-1]:
        return {}
    following = names[names.index(column) + 1]
    joined = ((row.line, f"{row.values[column]},{row.values[following]}") for row in rows)
    split = {line: text for line, text in joined if re.fullmatch(r"-?\$?\d{1,3},\d{3}(?:\.\d+)?", text)}
    others = [row.values[following] for row in rows if row.line not in split]
    if not others or any(re.fullmatch(r"-?[\d.]+", value) for value in others):
        return {}
    return {
        line: f"its gold may be {number}, split at the comma into '{following}'; quote it, {_AS_WRITTEN}"
        for line, number in split.items()
    }
