"""Prompts that users can replace, and fitting one to a context."""

import re
from collections.abc import Callable, Mapping, Sequence

from pydantic import AfterValidator

from tersely.errors import suggest

# The braces of a LaTeX command, as in \boxed{answer}, are text.
_SLOT = re.compile(r"(\\[a-zA-Z]+)?\{([a-z_]{3,})\}")
_GAP = "\n[...]\n"


def template(*required: str, optional: Sequence[str] = ()) -> AfterValidator:
    """Make a validator that checks the names that a template has in braces."""

    def check(text: str) -> str:
        known = [*required, *optional]
        for command, name in _SLOT.findall(text):
            if not command and name not in known:
                raise ValueError(f"nothing fills {{{name}}} here. {suggest(name, known)}")
        if missing := [name for name in required if f"{{{name}}}" not in text]:
            raise ValueError(f"the template leaves out {{{missing[0]}}}. Add it.")
        return text

    return AfterValidator(check)


def fill(text: str, values: Mapping[str, str]) -> str:
    """Fill a template in one pass, so that braces in a value are left alone."""
    return _SLOT.sub(lambda slot: (slot[1] or "") + _braced(slot, values), text)


def shorten_to_fit(
    values: Mapping[str, str], order: Sequence[str], fits: Callable[[Mapping[str, str]], bool]
) -> dict[str, str] | None:
    """Cut as little as will fit from the middle of each value in `order`. Return None if nothing fits."""
    values = dict(values)
    if fits(values):
        return values
    for name in order:
        text = values[name]
        values[name] = _without_middle(text, 0)
        if fits(values):
            low, high = 0, len(text)  # `low` characters fit, and `high` do not
            while high - low > 1:
                middle = (low + high) // 2
                low, high = (
                    (middle, high) if fits(values | {name: _without_middle(text, middle)}) else (low, middle)
                )
            return values | {name: _without_middle(text, low)}
    return None


def _braced(slot: re.Match[str], values: Mapping[str, str]) -> str:
    value = values.get(slot[2], slot[2])
    return value if slot[2] in values and not slot[1] else f"{{{value}}}"


def _without_middle(text: str, kept: int) -> str:
    return text[: kept // 2] + _GAP + text[len(text) - (kept - kept // 2) :]
