"""Putting any text into Markdown."""

import re


def code(text: str, *, block: bool = False) -> str:
    """Quote text so that Markdown shows it as it is."""
    ticks = "`" * max([3 if block else 1, *(len(run) + 1 for run in re.findall("`+", text))])
    if block:
        return f"{ticks}text\n{text}\n{ticks}"
    line = " ".join(text.split())
    return f"{ticks} {line} {ticks}" if "`" in line else f"`{line}`"
