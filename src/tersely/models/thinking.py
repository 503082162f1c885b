"""Telling a response's thinking from its reply."""

OPEN, CLOSE = "<think>", "</think>"


def is_thinking(text: str) -> bool:
    """Tell whether the text ends inside a thinking block."""
    return text.rfind(OPEN) > text.rfind(CLOSE)


def reply(response: str, *, opened: bool = False) -> str | None:
    """Return what follows the thinking, or None if it never ends. `opened` says that the prompt began it."""
    if is_thinking(OPEN + response if opened else response):
        return None
    return response.rpartition(CLOSE)[2]


def conclusion(gold: str) -> str:
    """Write a reply for a solution that is all thinking."""
    return f"The answer is \\boxed{{{gold}}}."


def continuing(text: str, *, opened: bool, gold: str = "", is_reply: bool = False) -> str:
    """Rewrite a whole solution as the continuation of a prompt, with its thinking opened once, and closed.

    Where the prompt `opened` the thinking and the text has none, the text becomes the thinking, and the reply
    states the `gold`, or repeats the text's last line. A text that `is_reply` gets an empty thinking.
    """
    text = text.strip()
    if not opened:
        return f"{OPEN}\n{text}" if CLOSE in text and OPEN not in text else text
    if text.startswith(OPEN) or CLOSE in text:
        return text.removeprefix(OPEN).lstrip()
    if is_reply:
        return f"{CLOSE}\n\n{text}"
    last_line = text.rpartition("\n")[2]
    return f"{text}\n{CLOSE}\n\n{conclusion(gold) if gold else last_line}"
