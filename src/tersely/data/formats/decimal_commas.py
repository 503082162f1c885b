"""Numbers in a table from a locale that writes 1.234,5 for 1234.5."""

import logging
import re
from collections.abc import Sequence
from typing import Any

log = logging.getLogger(__name__)

ADVICE = "set columns.decimal_comma to true or false"

_EUROPEAN = re.compile(r"-?(?:\d+|[1-9]\d{0,2}(?:[. \u00a0\u202f']\d{3})+)(?:,\d+)?(?:[eE][-+]?\d+)?%?")
_EITHER = re.compile(r"-?[1-9]\d{0,2}[.,]\d{3}")
_OR_A_LIST = re.compile(r"-?\d+,(?:0|[1-9]\d*)")
_ENGLISH = re.compile(r"-?[\d,]*\.\d+|-?\d{1,3}(?:,\d{3}){2,}")
_LONGEST_NUMBER = 40


def has_decimal_commas(rows: Sequence[dict[str, Any]], *, semicolons: bool) -> bool | None:
    """Tell from all of a table's numbers how it writes decimals, or return None if they do not show it."""
    cells = {cell for *_, cell in _marked_cells(rows)}
    either = sorted(filter(_EITHER.fullmatch, cells))
    or_lists = sorted(filter(_OR_A_LIST.fullmatch, cells.difference(either)))
    clear = cells.difference(either, or_lists)
    european, english = any(map(_EUROPEAN.fullmatch, clear)), any(map(_ENGLISH.fullmatch, clear))
    if european or english:
        return None if european and english else european
    if not or_lists:
        if either and semicolons:
            log.warning(
                f"Nothing in the file says whether {either[0]} has decimals or thousands. It is read as in "
                f"English; to decide, {ADVICE}."
            )
        return False
    if not semicolons or any("." in cell for cell in either):
        return None
    log.warning(
        f"The file has semicolons, so {or_lists[0]} is read as a decimal, not a list; to decide, {ADVICE}."
    )
    return True


def depends_on_the_locale(cell: str) -> bool:
    return bool(re.search("[.,]", cell) and _EUROPEAN.fullmatch(cell))


def with_decimal_points(rows: Sequence[dict[str, Any]]) -> None:
    """Rewrite numbers that have decimal commas, in place."""
    for row, name, cell in _marked_cells(rows):
        if _EUROPEAN.fullmatch(cell):
            row[name] = re.sub(r"[^-+\d,eE%]", "", cell).replace(",", ".")


def _marked_cells(rows: Sequence[dict[str, Any]]) -> list[tuple[dict[str, Any], str, str]]:
    return [
        (row, name, cell)
        for row in rows
        for name, cell in row.items()
        if isinstance(cell, str) and len(cell) <= _LONGEST_NUMBER and ("," in cell or "." in cell)
    ]
