"""How large a row may be. The limits lie far above real use, and stop a damaged file from hanging a job."""

from collections.abc import Collection

from tersely.data.formats.row import Row
from tersely.rows import MOST_LEVELS, column_key, size_of

_MOST_CHARACTERS = 10_000_000


def within_limits(row: Row, any_length: Collection[str] = ()) -> Row:
    """Return the row, or a faulty one in its place. Some columns, such as tests, may have `any_length`."""
    for name, value in row.values.items():
        characters, levels = size_of(value)
        if levels > MOST_LEVELS:
            return Row(row.line, {}, f"its {name!r:.40} is nested more than {MOST_LEVELS} levels deep")
        if characters > _MOST_CHARACTERS and column_key(name) not in any_length:
            return Row(row.line, {}, f"its {name!r:.40} is longer than {_MOST_CHARACTERS:,} characters")
    return row
