"""Putting any text into Markdown."""

import re

from tersely.terminal import printable


def code(text: str) -> str:
    """Quote text on one line, so that Markdown shows it as it is."""
    line = " ".join(printable(text).split())
    ticks = "`" * max([1, *(len(run) + 1 for run in re.findall("`+", line))])
    return f"{ticks} {line} {ticks}" if "`" in line else f"`{line}`"
