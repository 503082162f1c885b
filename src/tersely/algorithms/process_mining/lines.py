"""The lines of a text that count as its reasoning."""

from tersely.models.thinking import CLOSE, OPEN


def reasoning_lines(text: str, tags: tuple[str, str] = (OPEN, CLOSE)) -> list[str]:
    """Return the non-empty lines of the thinking, or of the whole text if its thinking is absent or empty."""
    opening, closing = tags
    thinking, _, reply = text.replace(opening, "").partition(closing)
    return [line for raw in (thinking.strip() or reply).splitlines() if (line := raw.strip())]
