"""Golds in a table that may no longer be what their author wrote."""

import re
from collections.abc import Sequence
from typing import Any

from tersely.data.formats import decimal_commas
from tersely.data.formats.row import Row, Table
from tersely.rows import cell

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


def damaged_golds(rows: Sequence[Row], column: str) -> dict[int, str]:
    """Give the reason for each line whose gold a spreadsheet, or a missing quote, may have changed."""
    rows = [row for row in rows if row.table]
    if not rows or not (table := rows[0].table):
        return {}
    split = _split_at_thousands(rows, column) if table.delimiter == "," else {}
    return split | {row.line: reason for row in rows if (reason := _damage(cell(row.values, column), table))}


def _damage(gold: Any, table: Table) -> str | None:
    text, as_text = str(gold), f"format the column as text, {_AS_WRITTEN}"
    if table.decimal_comma is None and isinstance(gold, str) and decimal_commas.depends_on_the_locale(text):
        return f"its gold {text} may be a decimal, a list or thousands; {decimal_commas.ADVICE}"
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
    split = {
        row.line: number
        for row in rows
        if re.fullmatch(
            r"-?\$?\d{1,3},\d{3}(?:\.\d+)?", number := f"{row.values[column]},{row.values[following]}"
        )
    }
    others = [row.values[following] for row in rows if row.line not in split]
    if not others or any(re.fullmatch(r"-?[\d.]+", value) for value in others):
        return {}
    return {
        line: f"its gold may be {number}, split at the comma into '{following}'; quote it, {_AS_WRITTEN}"
        for line, number in split.items()
    }
