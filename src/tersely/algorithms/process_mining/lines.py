"""The lines of a text that count as its reasoning."""

from tersely.thinking import CLOSE, OPEN, format_in


def reasoning_lines(text: str, tags: tuple[str, str] = (OPEN, CLOSE)) -> list[str]:
    """Return the non-empty lines of the thinking, or of the whole text if its thinking is absent or empty."""
    opening, closing = tags
    text = format_in(text).in_think_tags(text) if tags == (OPEN, CLOSE) else text
    thinking, _, reply = text.replace(opening, "").partition(closing)
    return [line for raw in (thinking.strip() or reply).splitlines() if (line := raw.strip())]
