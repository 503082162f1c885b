"""Numbers in a table from a locale that writes 1.234,5 for 1234.5."""

import logging
import re
from collections.abc import Sequence
from typing import Any

log = logging.getLogger(__name__)

ADVICE = "set columns.decimal_comma to true or false"

_EUROPEAN = re.compile(r"-?(?:\d+|[1-9]\d{0,2}(?:[. \u00a0\u202f']\d{3})+)(?:,\d+(?:[eE][-+]?\d+)?)?%?")
_EITHER = re.compile(r"-?[1-9]\d{0,2}[.,]\d{3}")
_OR_A_LIST = re.compile(r"-?\d+,(?:0|[1-9]\d*)")
_ENGLISH = re.compile(r"-?[\d,]*\.\d+(?:[eE][-+]?\d+)?|-?\d{1,3}(?:,\d{3}){2,}")
_QUANTITY = re.compile(
    r"(?P<currency>(?:[€$£]\s?)?)(?P<number>-?[\d.,].*?)(?P<unit>(?:\s?[€$£]|\s[^\W\d_]+)?)"
)
_LONGEST_NUMBER = 40


def has_decimal_commas(rows: Sequence[dict[str, Any]], delimiter: str | None) -> bool | None:
    """Tell from all of a table's numbers how it writes decimals, or return None if they do not show it."""
    numbers = {found["number"] for *_, found in _marked_numbers(rows)}
    either = sorted(filter(_EITHER.fullmatch, numbers))
    or_lists = sorted(filter(_OR_A_LIST.fullmatch, numbers.difference(either)))
    clear = numbers.difference(either, or_lists)
    european, english = any(map(_EUROPEAN.fullmatch, clear)), any(map(_ENGLISH.fullmatch, clear))
    both_marks = bool(or_lists) and any("." in number for number in either)
    if delimiter == ",":  # it is English, unless the only numbers that show anything speak against that
        return None if (european or both_marks) and not english else False
    if european or english:
        return None if european and english else european
    if not or_lists:
        return None if either and delimiter == ";" else False
    if delimiter != ";" or both_marks:
        return None
    log.warning(
        f"The file has semicolons, so {or_lists[0]} is read as a decimal, not a list; to decide, {ADVICE}."
    )
    return True


def depends_on_the_locale(cell: str) -> bool:
    return bool((found := _marked_number(cell)) and _EUROPEAN.fullmatch(found["number"]))


def with_decimal_points(rows: Sequence[dict[str, Any]]) -> None:
    """Rewrite numbers that have decimal commas, in place."""
    for row, name, found in _marked_numbers(rows):
        if _EUROPEAN.fullmatch(found["number"]):
            number = re.sub(r"[^-+\d,eE%]", "", found["number"]).replace(",", ".")
            row[name] = f"{found['currency']}{number}{found['unit']}"


def _marked_numbers(rows: Sequence[dict[str, Any]]) -> list[tuple[dict[str, Any], str, re.Match[str]]]:
    return [
        (row, name, found) for row in rows for name, cell in row.items() if (found := _marked_number(cell))
    ]


def _marked_number(cell: Any) -> re.Match[str] | None:
    """Match a cell that is a number with a point or a comma, and perhaps with a currency or a unit."""
    marked = isinstance(cell, str) and len(cell) <= _LONGEST_NUMBER and ("," in cell or "." in cell)
    return _QUANTITY.fullmatch(cell) if marked else None
