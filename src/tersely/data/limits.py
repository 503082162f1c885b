"""How large input may be. The limits lie far above real use, and stop a damaged file from hanging a job."""

from collections.abc import Collection

from tersely.data.formats.row import Row
from tersely.rows import MOST_LEVELS, UnusableRowError, column_key, size_of
from tersely.types import Problem

MOST_COLUMNS = 1000  # of a workbook
MOST_EXPANSION = 100
_ALWAYS_UNPACKED = 100_000_000  # bytes
_MOST_CHARACTERS = 10_000_000
_LONGEST_PROMPT = 1_000_000  # characters, which are about a quarter of a million tokens


def most_unpacked(packed: int) -> int:
    """Give the most bytes that a compressed file of this size may unpack to."""
    return max(MOST_EXPANSION * packed, _ALWAYS_UNPACKED)


def within_limits(row: Row, any_length: Collection[str] = ()) -> Row:
    """Return the row, or a faulty one in its place. Some columns, such as tests, may have `any_length`."""
    for name, value in row.values.items():
        characters, levels = size_of(value)
        if levels > MOST_LEVELS:
            return Row(row.line, {}, f"its {name!r:.40} is nested more than {MOST_LEVELS} levels deep")
        if characters > _MOST_CHARACTERS and column_key(name) not in any_length:
            return Row(row.line, {}, f"its {name!r:.40} is longer than {_MOST_CHARACTERS:,} characters")
    return row


def check_prompt_size(problem: Problem) -> None:
    if size_of([problem.messages, problem.tools])[0] > _LONGEST_PROMPT:
        raise UnusableRowError(f"its prompt is longer than {_LONGEST_PROMPT:,} characters; shorten it")
