"""Telling a response's thinking from its reply."""

OPEN, CLOSE = "<think>", "</think>"


def is_thinking(text: str) -> bool:
    """Whether the text ends inside a thinking block."""
    return text.rfind(OPEN) > text.rfind(CLOSE)


def reply(response: str, *, opened: bool = False) -> str | None:
    """What follows the thinking, or None if the thinking never ends. `opened`: the prompt began it."""
    if is_thinking(OPEN + response if opened else response):
        return None
    return response.rpartition(CLOSE)[2]
