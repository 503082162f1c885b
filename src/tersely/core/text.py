"""Showing a user's text as text, in a terminal or in Markdown, whatever characters it holds."""

import re
from typing import Any

from rich.console import Console
from rich.text import Text

# These move the cursor, begin an escape sequence, or reorder the text.
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    """Spell out each control character but the line break and the tab."""
    return _CONTROLS.sub(lambda control: ascii(control[0])[1:-1], text.replace("\r\n", "\n"))


class PlainConsole(Console):
    """A console that reads neither markup nor escapes in the strings that it prints, also in tables."""

    def __init__(self, **options: Any) -> None:
        super().__init__(highlight=False, markup=False, emoji=False, **options)

    def render_str(self, text: str, **options: Any) -> Text:
        return super().render_str(printable(text), **options)


def code(text: str) -> str:
    """Quote text on one line, so that Markdown shows it as it is."""
    line = " ".join(printable(text).split())
    ticks = "`" * max([1, *(len(run) + 1 for run in re.findall("`+", line))])
    return f"{ticks} {line} {ticks}" if "`" in line else f"`{line}`"
