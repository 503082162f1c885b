"""Numbers in a table with semicolons, the delimiter of locales that write 1.234,5 for 1234.5."""

import logging
import re
from collections.abc import Sequence

log = logging.getLogger(__name__)

_EUROPEAN = re.compile(r"-?(?:\d+|[1-9]\d{0,2}(?:[. \u00a0\u202f']\d{3})+)(?:,\d+)?(?:[eE][-+]?\d+)?%?")
_EITHER = re.compile(r"-?[1-9]\d{0,2}[.,]\d{3}")
_ENGLISH = re.compile(r"-?[\d,]*\.\d+|-?\d{1,3}(?:,\d{3}){2,}")


def with_decimal_points(rows: Sequence[dict[str, str]]) -> None:
    """Rewrite decimal commas in place. The file's other numbers say what 1,500 and 1.500 mean in it."""
    cells = [(row, name, cell) for row in rows for name, cell in row.items() if "," in cell or "." in cell]
    plain = [cell for *_, cell in cells if not _EITHER.fullmatch(cell)]
    european = any(map(_EUROPEAN.fullmatch, plain))
    if not european and len(plain) < len(cells) and not any(map(_ENGLISH.fullmatch, plain)):
        example = next(cell for *_, cell in cells if _EITHER.fullmatch(cell))
        log.warning(
            f"Nothing in the file says whether {example} has decimals or thousands. It is read as in "
            "English; if that is wrong, write such numbers without separators and with a decimal point."
        )
    for row, name, cell in cells if european else ():
        if _EUROPEAN.fullmatch(cell):
            row[name] = re.sub(r"[^-+\d,eE%]", "", cell).replace(",", ".")
